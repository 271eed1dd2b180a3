"""Every GPU kernel compiles for every supported card, with no GPU, and stays within that card's limits."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from qkit_codebooks._runtime.cards import CARDS, OLDEST_ARCH

ROOT = Path(__file__).parent.parent
HOPPER_ONLY = {"qkit_codebooks/tall.cu"}
MOST_THREADS, REGISTERS_OF_A_BLOCK, REGISTERS_OF_A_THREAD = 1024, 65536, 255  # on all of these cards


def kernels_in_the_source():
    for package in ROOT.glob("packages/*/src/qkit_*"):
        for path in package.rglob("*.cu"):
            if "__global__" in path.read_text("utf-8"):
                yield f"{package.name}/{path.as_posix().partition('_gpu/cuda/')[2]}"
        for path in package.glob("**/_gpu/triton/*.py"):
            for name in re.findall(r"^def (\w+_kernel)\(", path.read_text("utf-8"), re.MULTILINE):
                yield f"{package.name}/{path.stem}.{name}"


@pytest.mark.skipif(sys.platform != "linux", reason="Triton and NVRTC come with torch on Linux only")
@pytest.mark.parametrize("plans", ["hungriest", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.parametrize("card", [card for card in CARDS.values() if card.arch >= OLDEST_ARCH], ids=lambda c: c.name)
def test_every_kernel_fits(card, plans):
    command = sys.executable, ROOT / "tests/cards/build_for_card.py", card.name, plans
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    builds = json.loads(done.stdout)
    assert builds.keys() == set(kernels_in_the_source()) - (set() if card.is_hopper else HOPPER_ONLY)

    def fits(shared, registers, threads):
        registers_fit = 0 < registers <= REGISTERS_OF_A_THREAD and registers * threads <= REGISTERS_OF_A_BLOCK
        return shared <= card.shared_bytes and threads <= MOST_THREADS and registers_fit

    assert not [(name, needs) for name, each in builds.items() for needs in each if not fits(**needs)]
