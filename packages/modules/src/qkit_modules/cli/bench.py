"""`qkit bench`."""

import contextlib
import importlib.util
import json
import sys
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from .. import bench as harness
from .commands import Device, _check_range, _device, app
from .terminal import escaping, note, one_line


def _list(patterns: list[str]) -> None:
    suites = harness.select_suites(patterns, None)
    width = max(len(suite.name) for suite in suites)
    for suite in suites:
        print(f"{suite.name:<{width}}  {', '.join(suite.devices):<9}  {suite.summary}")


def _run(patterns: list[str], options: harness.Options, output: Path | None, tables: bool) -> harness.Report:
    suites, stdout = harness.select_suites(patterns, options.device.type), sys.stdout
    # What a peer prints must not land in the JSON.
    with (
        torch.cuda.device(options.device if options.device.type == "cuda" else -1),
        contextlib.redirect_stdout(sys.stderr),
    ):
        runner = harness.Runner(options)
        if tables:
            print(harness.heading(runner.report), file=stdout, flush=True)
        for suite in suites:
            start, results = time.perf_counter(), []
            for result in runner.run(suite):
                results.append(result)
                if output:
                    harness.write_report(runner.report, output)
            if tables and results:
                print(f"\n{harness.suite_table(suite.name, results)}", file=stdout, flush=True)
            took = f"{len(results)} cases in {time.perf_counter() - start:.1f} s"
            note(f"{suite.name}: {took if results or not suite.needs else 'skipped'}")
    if output:
        harness.write_report(runner.report, output)
    return runner.report


def _load(path: Path, tables: bool) -> harness.Report:
    report = harness.read_report(path)
    if tables:
        suites = (harness.suite_table(*suite) for suite in harness.by_suite(report).items())
        print("\n\n".join([harness.heading(report), *suites]))
    return report


def _check_destinations(output: Path | None, plot: Path | None, check: bool) -> None:
    """Before the run, which may be long."""
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ValueError(f"output must be a file in a folder that exists, got {str(output)!r}")
    if plot and check:
        raise ValueError("plot needs times, so it cannot go with --check")
    if plot and plot.exists() and not plot.is_dir():
        raise ValueError(f"plot must be a folder, got the file {str(plot)!r}")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plot needs matplotlib, which the extra qkit-modules[plots] installs")


@app.command()
@escaping()
def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help="Names or globs, such as routing or '*.experts'.", show_default="all")
    ] = None,
    device: Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Name the suites, and run none.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Use small sizes, whose times mean little.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Check the results, and time nothing.")] = False,
    threads: Annotated[int | None, typer.Option(help="How many CPU threads to use.", show_default="torch's")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the JSON here after each case.")] = None,
    load: Annotated[Path | None, typer.Option(help="Show or plot saved JSON, and run nothing.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write an SVG for each suite to this folder.")] = None,
) -> None:
    """Check and time the kernels, beside whichever peers are installed."""
    if list_only:
        return _list(suites or [])
    _check_destinations(output, plot, check)
    if load:
        running = {"SUITE": suites, "--quick": quick, "--check": check, "--threads": threads, "--output": output}
        if given := [name for name, value in running.items() if value]:
            raise ValueError(f"load runs nothing, so it cannot go with {given[0]}")
        report = _load(load, tables=not as_json)
    else:
        from ..hf.folder import checked_device

        if threads is not None:
            _check_range("threads", threads, 1, 2**16)
            torch.set_num_threads(threads)
        options = harness.Options(checked_device(_device(device)), quick, check)
        report = _run(suites or [], options, output, tables=not as_json)
    if report["absent"]:
        note(f"Not installed, so left out: {', '.join(report['absent'])}")
    if as_json:
        print(json.dumps(report))
    if plot:
        from ..bench.plots import plot_report

        note(f"Wrote {len(plot_report(report, plot, load))} plots to {plot}")
    if failed := harness.failures(report):
        first = f"{failed[0]['suite']}, {harness.label(failed[0])}: {failed[0]['message']}"
        sys.exit(f"qkit: {len(failed)} of {len(report['results'])} cases failed; the first is {one_line(first)}")
    return None
