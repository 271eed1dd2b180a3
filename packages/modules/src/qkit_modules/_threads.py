"""Makes the `qkit` command's idle threads sleep. OpenMP reads the setting once, so this is imported before torch.

By default they spin. If another process takes a core, each small operation then waits out a whole time slice: on two
cores, sampling took eight times as long as alone, against twice with this setting. A program that only imports qkit
keeps its own settings, and so does `qkit bench`, which measures what such a program gets.
"""

import os
import sys
from pathlib import Path

_START = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]  # it ends in the script's name, or the module's
if _START and Path(_START[-1]).stem in ("qkit", "qkit_modules") and sys.argv[1:2] != ["bench"]:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
