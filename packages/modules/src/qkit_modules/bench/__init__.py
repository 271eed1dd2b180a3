"""The harness of `qkit bench`. `cases` says how to write a suite."""

from .results import Report, by_suite, failures, label, read_report, write_report
from .runner import Options, Runner
from .suites import Suite, find_suites, select_suites
from .table import heading, suite_table

__all__ = [
    "Options",
    "Report",
    "Runner",
    "Suite",
    "by_suite",
    "failures",
    "find_suites",
    "heading",
    "label",
    "read_report",
    "select_suites",
    "suite_table",
    "write_report",
]
