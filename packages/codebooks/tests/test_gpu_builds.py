"""Every GPU kernel compiles, with no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import HYB, LATTICE
from qkit_codebooks import Code
from qkit_codebooks._gpu import nvrtc
from qkit_codebooks._gpu.cuda import factored as cuda_layers
from qkit_codebooks._gpu.cuda import matmul as cuda_matmul
from qkit_codebooks._gpu.cuda import tall as cuda_tall
from qkit_codebooks._gpu.cuda import transform as cuda_transform
from qkit_codebooks._gpu.cuda import viterbi as cuda_viterbi
from qkit_codebooks._gpu.cuda.factored import Prologue

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton and NVRTC come with torch on Linux only")
A100, RTX_3090, H100 = nvrtc.Gpu(80, 108, 163 << 10), nvrtc.Gpu(86, 82, 99 << 10), nvrtc.Gpu(90, 132, 227 << 10)


@pytest.fixture(autouse=True)
def _fresh_cache(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings", reason="this build of torch brings no NVRTC")
    monkeypatch.setenv("QKIT_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])
def test_cuda_kernels_compile(gpu):
    half, brain, single = torch.float16, torch.bfloat16, torch.float32
    kernels = [
        cuda_viterbi.plan(16, 4, 2, half, 8, gpu),
        cuda_viterbi.plan(12, 8, 1, single, 1, gpu),
        cuda_matmul.plan_matmul(LATTICE[3], (128, 32, 32), 1, (half, half, single), True, gpu),
        cuda_matmul.plan_matmul(HYB[2], (128,), 4, (single, brain, brain), False, gpu),
        cuda_matmul.plan_matmul(LATTICE[4], (180,), 1, (half, half, single), True, gpu, bands=28),
        cuda_transform.plan(8192, True, (brain, half, single, single), gpu),
        cuda_transform.plan(16384, False, (single, brain, half, brain), gpu),
        cuda_layers.plan(11, True, Prologue(gated=True), (brain, half, single, single), gpu),
        cuda_layers.plan(4, False, Prologue(adds=True, norms=True, eps=1e-5), (half, half, single, brain), gpu),
        cuda_layers.plan(28, False, None, (single, brain, half, brain), gpu),
        cuda_matmul.plan_decode(Code(12, 7, 1, "lattice", 9), brain, half),
    ]
    if gpu is H100:
        kernels += [cuda_tall.plan(LATTICE[K], half, tokens, gpu) for K, tokens in enumerate(cuda_tall.TILINGS, 2)]
    for kernel in kernels:
        assert nvrtc.build(kernel, gpu.arch).startswith(b"\x7fELF")


@pytest.mark.parametrize("gpu", [A100, RTX_3090, H100], ids=["sm_80", "sm_86", "sm_90"])
def test_every_plan_fits_shared_memory(gpu):
    for K in range(2, 9):
        for down in (1, 128, 344, 896):
            for octets in (1, 2, 4):
                code = Code(16, K, 1, "lattice", 9)
                kernel = cuda_matmul.plan_matmul(code, (down,), octets, (torch.float16,) * 3, False, gpu)
                assert kernel.shared_bytes <= gpu.shared_bytes
        assert all(cuda_tall.plan(code, torch.float16, tokens, H100)["STAGES"] >= 3 for tokens in cuda_tall.TILINGS)
        assert cuda_viterbi.plan(16, K, 1, torch.float32, 8, gpu).shared_bytes <= gpu.shared_bytes


def test_a_damaged_cache_file_is_rebuilt(tmp_path):
    kernel = cuda_matmul.plan_decode(HYB[2], torch.float16, torch.float16)
    binary = nvrtc.build(kernel, 80)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert nvrtc.build(kernel, 80) == binary
    assert path.read_bytes() == whole


@pytest.mark.parametrize("arch", ["80", "90"])
def test_triton_kernels_compile(arch):
    script = Path(__file__).with_name("compile_triton.py")
    done = subprocess.run(
        [sys.executable, script, arch], env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    names = "viterbi", "decode", "matmul", "transform", "packed", "decoded", "schedule", "gather"
    assert set(done.stdout.split()) == {f"{name}_kernel" for name in names}
