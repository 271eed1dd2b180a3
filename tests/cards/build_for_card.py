"""Plans the workloads' launches for one card, compiles them with no GPU, and prints what each build needs as JSON.

Usage: build_for_card.py CARD [all]. Without `all`, only the hungriest plan of each kernel is compiled.
"""

import functools
import importlib
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from types import SimpleNamespace

import triton
from qkit_codebooks._runtime import cards
from triton.backends.compiler import GPUTarget
from workloads import WORKLOADS

CARD = cards.CARDS[sys.argv[1]]
# By each kernel's name and then by each distinct plan: a guess at its appetite, and a function that builds it.
PLANS = defaultdict(dict)


def resources(binary):
    """Registers for each thread, and static shared memory."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return [int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "SHARED")]


def build_cuda(compile_for, kernel):
    registers, static = resources(compile_for(kernel, CARD))
    # From Hopper on, a binary's figure includes a kilobyte that the system keeps. The card's limit already omits it.
    static = max(static - 1024 * (CARD.arch >= 90), 0)
    return {"shared": kernel.shared_bytes + static, "registers": registers, "threads": kernel.threads}


def record_cuda(runtime, kernel, *_):
    CARD.check_launch(kernel.files[-1], kernel.shared_bytes, kernel.pdl, kernel.needs_hopper, kernel.cluster)
    appetite = kernel.shared_bytes, kernel.threads * kernel.defines.get("TILES", 1) * kernel.defines.get("OCTETS", 1)
    name = f"{runtime.PACKAGE}/{kernel.files[-1]}.cu"
    PLANS[name][kernel] = appetite, functools.partial(build_cuda, runtime.build, kernel)


def build_triton(kernel, arguments, options):
    built = triton.JITFunction.run(kernel, *arguments, **options | {"warmup": True})
    CARD.check_launch(kernel.__name__, 0, built.metadata.launch_pdl)
    registers, threads = resources(built.asm["cubin"])[0], 32 * built.metadata.num_warps
    return {"shared": built.metadata.shared, "registers": registers, "threads": threads}


def record_triton(kernel, *arguments, **options):
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    constants = [given[parameter.name] for parameter in kernel.params if parameter.is_constexpr]
    dtypes = [getattr(value, "dtype", value is None) for value in arguments]
    stages, warps = options.get("num_stages", 3), options.get("num_warps", 4)
    tiles = [value for value in constants if type(value) is int and value > 0 and value.bit_count() == 1]
    appetite = math.prod(tiles) * stages * arguments[0].itemsize
    name = f"{kernel.__module__.partition('.')[0]}/{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"
    build = functools.partial(build_triton, kernel, arguments, options)
    PLANS[name][repr((constants, dtypes, stages, warps))] = appetite, build


def pretend():
    """Gives every device the card's description, and turns each launch into a record."""
    target = GPUTarget("cuda", CARD.arch, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = lambda kernel, grid: functools.partial(record_triton, kernel, grid=grid)
    for package in "blockwise", "codebooks", "layouts", "modules", "routing":
        runtime = importlib.import_module(f"qkit_{package}._runtime.nvrtc")
        runtime.launch = runtime.load = functools.partial(record_cuda, runtime)
        runtime.cards.card_of = lambda device: CARD


if __name__ == "__main__":
    pretend()
    for workload in WORKLOADS:
        workload()
    needs = {}
    for name, plans in PLANS.items():
        ranked = sorted(plans.values(), key=lambda plan: plan[0], reverse=True)
        needs[name] = [build() for _, build in (ranked if "all" in sys.argv else ranked[:1])]
    print(json.dumps(needs))
