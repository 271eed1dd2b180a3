"""Trellis quantization of Llama-2-7B's shape at `--effort best` (L=16), projected to 32 blocks from two timed ones.

It counts the sensitivities and the calibration, on the default 131,072 tokens, and leaves out recovery. The first block
also pays for what happens once, such as compiling, so the projection takes it once and the second 31 times.
"""

import functools
import time

import torch
from qkit_modules import QkitConfig
from qkit_modules.quantize.calibration import tokens as calibration
from qkit_modules.quantize.passes.rounding import round_blocks
from qkit_modules.quantize.passes.sensitivity import measure_sensitivities
from qkit_modules.quantize.passes.state import Run
from qkit_modules.quantize.plan import plan_model
from qkit_modules.quantize.work import InMemory

from ._models import LLAMA, dense

DEVICES = ("cuda",)


def job(device, bits, tiny):
    """The errors of the layers as multiples of 4^-bits, the bound for Gaussian weights, and the seconds."""
    model, recipe = dense(LLAMA, device, tiny, 2), QkitConfig("trellis", bits=bits).recipe("best")
    shape = (2, 256) if tiny else (calibration.budget(model, "best", sampled=False) // 1024, 1024)
    windows, marks = torch.randint(model.config.vocab_size, shape), []

    def progress(stage, *_):
        if stage == "Quantizing blocks":  # before the first, and after each
            torch.cuda.synchronize(device)
            marks.append(time.perf_counter())

    start = time.perf_counter()
    run = Run(model, plan_model(model, recipe), recipe, windows, 0, InMemory(), progress)
    measure_sensitivities(run)
    round_blocks(run)
    sensitivities, first, second = torch.tensor([start, *marks], dtype=torch.float64).diff().tolist()
    figures = {"sensitivities s": sensitivities, "first block s": first, "second block s": second}
    errors = [weight.error * 4**bits for block in run.blocks() for weight in block.values()]
    return errors, figures | {"seconds": 16 * sensitivities + first + 31 * second}


def cases(device, quick):
    for bits in (2,):
        yield {
            "name": LLAMA,
            "params": {"bits": bits},
            "ours": {
                "run": functools.partial(job, device, bits, True),
                "measure": lambda bits=bits: job(device, bits, quick)[1],
            },
            # With no Hessian to help, Gaussian weights would give 1.1 to 1.3.
            "check": lambda done: len(done[0]) == 14 and all(0 < error < 1.5 for error in done[0]),
        }
