"""What a suite must give the harness.

A suite is a module in a package's `benchmarks` folder that defines `cases(device, quick)`, a generator of plain dicts,
so that it imports nothing from here. `quick` asks for sizes that a CPU runs in a moment. The first line of its
docstring describes it. It may set two literals: `DEVICES`, by default ("cpu", "cuda"), and `NEEDS`, the modules without
which it is skipped.

A case has these keys. The starred ones are required.

    name*      Cases of one name share a panel in a plot.
    params     A dict of numbers and strings. The last is a plot's x axis.
    setup      A function that returns more of these keys. Do the work here: an exception then costs only this case,
               where one in the generator ends the suite.
    ours*      A contender.
    check*     A function of what `ours` returned. It gives `(got, want, tolerance)`, or a list of them, or a bool. The
               tolerance bounds ‖got − want‖ / ‖want‖, and 0 asks for equality. Nothing is timed unless it passes.
    baselines  {label: contender}, for what needs no other library.
    peers      {label: function from the peer's module to a contender}. A label starts with the name to import, as in
               "triton_kernels, 4 warps". An absent peer is left out.
    bytes      The least that one call must read and write.
    flops      Floating-point operations in one call.
    items      `(count, unit)` for one call, such as `(128, "tokens")`.
    eager      True to time by the clock on a GPU too, and not in a CUDA graph.

A contender is a function of no arguments, or a dict with `run` or `measure`:

    run        The function to time. It is called once first, also under `--check`, and the check gets its result.
    weights    A function that makes a new copy of what `run` then takes as its one argument. A CUDA graph goes through
               enough copies that none is still in the L2 cache when its turn comes again.
    measure    Instead of the harness's timing, a function that returns {"seconds": of one call, **figures}. It is not
               called under `--check`. Without `run`, the check gets None.
    figures    A function that returns more numbers to report, such as {"peak MB": 12.5}. It is called after timing.
    bytes      If they differ from the case's.
    check      For a baseline or a peer, which is otherwise not checked.

The harness seeds torch before each `setup`, and leaves the grad mode and the default device alone.
"""

from collections.abc import Mapping
from typing import Any

import torch

Case = Mapping[str, Any]
Contender = dict[str, Any]

_CASE_KEYS = {"name", "params", "setup", "ours", "check", "baselines", "peers", "bytes", "flops", "items", "eager"}
_CONTENDER_KEYS = {"run", "weights", "measure", "figures", "bytes", "check"}


class CheckError(Exception):
    """A result is wrong."""


def completed(case: Case) -> Case:
    """With what its `setup` adds."""
    case = {**case, **case["setup"]()} if "setup" in case else case
    if unknown := case.keys() - _CASE_KEYS:
        raise ValueError(f"a case's keys must be among {sorted(_CASE_KEYS)}, got {sorted(unknown)}")
    if missing := {"ours", "check"} - case.keys():
        raise ValueError(f"a case must have {sorted(missing)}, got only {sorted(case)}")
    return case


def contender_of(given: Any, case: Case) -> Contender:
    contender = {"run": given} if callable(given) else dict(given)
    if contender.keys() - _CONTENDER_KEYS or not contender.keys() & {"run", "measure"}:
        raise ValueError(
            f"a contender must have run or measure, and keys among {sorted(_CONTENDER_KEYS)}, got {sorted(contender)}"
        )
    return {"bytes": case.get("bytes"), **contender}


def verify(contender: Contender) -> None:
    """Runs it once, and raises CheckError unless its check, if it has one, passes."""
    operands = [contender["weights"]()] if "weights" in contender else []
    output = contender["run"](*operands) if "run" in contender else None
    if "check" not in contender:
        return
    verdict = contender["check"](output)
    if verdict is False:
        raise CheckError("the result is wrong")
    if verdict is not True:
        if not isinstance(verdict, tuple | list) or not verdict:
            raise ValueError(f"check must return a bool, (got, want, tolerance) or a list of those, got {verdict!r}")
        for comparison in verdict if isinstance(verdict, list) else [verdict]:
            _compare(*comparison)


@torch.no_grad()
def _compare(got: Any, want: Any, tolerance: float) -> None:
    got, want = torch.as_tensor(got), torch.as_tensor(want)
    if got.shape != want.shape:
        raise CheckError(f"the shape is {list(got.shape)}, not {list(want.shape)}")
    if tolerance == 0:
        if not torch.equal(got, want):
            raise CheckError(f"{int((got != want).sum())} of {want.numel()} values differ")
    elif not (error := float((got.float() - want.float()).norm() / want.float().norm())) <= tolerance:  # NaN fails
        raise CheckError(f"relative error {error:.3g} exceeds {tolerance:g}")
