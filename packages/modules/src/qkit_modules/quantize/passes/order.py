"""The order of the passes, for `qkit quantize` and for `quantize_model`."""

from .costs import measure_costs
from .recovery import recover
from .rounding import round_blocks
from .sensitivity import measure_sensitivities
from .state import Run
from .widths import choose_widths


def run_passes(run: Run) -> None:
    """Each pass skips the work whose result is already in the store, so a stopped job goes on where it was."""
    measure_costs(run)
    choose_widths(run)
    measure_sensitivities(run)
    round_blocks(run)
    run.ranks.leave()  # what follows is the first rank's alone, and the others would time out waiting for it
    if run.ranks.rank == 0:
        recover(run)
