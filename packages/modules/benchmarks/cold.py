"""The first two tokens of a loaded model, in a new process with empty kernel caches.

The second token captures the graph. "warm-up s" is what `Decoder.warm_up` then takes for all other sizes.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time

from qkit_modules import Decoder

from ._models import GPT_OSS, LLAMA, dense, in_format
from .decode import generate

DEVICES = ("cuda",)
MODELS = (LLAMA, "trellis 4"), (GPT_OSS, "mxfp4")


def child(name, format, device):
    """Two blocks compile what all would. It prints both times, and how many tokens came."""
    decoder = Decoder(in_format(dense(name, device, blocks=2), format))
    start = time.perf_counter()
    tokens = generate(decoder, 1, 128, 2).cpu()
    first = time.perf_counter()
    decoder.warm_up()
    print(first - start, time.perf_counter() - first, tokens.shape[1] - 128)


def setup(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | dict.fromkeys(("QKIT_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), folder)
        command = sys.executable, "-c", f"from {__name__} import child; child(*{arguments})"
        seconds, rest, tokens = subprocess.check_output(command, env=env, text=True).split()[-3:]
    figures = {"seconds": float(seconds), "warm-up s": float(rest)}
    return {"ours": {"measure": lambda: figures}, "check": lambda _: tokens == "2"}


def cases(device, quick):
    for name, format in MODELS[:1] if quick else MODELS:
        yield {"name": name, "params": {"format": format}, "setup": functools.partial(setup, name, format, str(device))}
