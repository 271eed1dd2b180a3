"""Every GPU kernel compiles with no GPU, and the package copes with what a machine lacks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import qkit_blockwise as qb
import torch
from helpers import assert_same, cpu_only
from qkit_blockwise import _checks, _ops
from qkit_blockwise._cpu import library

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Triton and NVRTC come with torch on Linux only")


@cpu_only
@on_linux
@pytest.mark.parametrize(("arch", "nested", "indices"), [("80", True, torch.int64), ("90", False, None)])
def test_the_cuda_kernel_compiles(arch, nested, indices, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings", reason="this build of torch brings no NVRTC")
    from qkit_blockwise._gpu import nvrtc
    from qkit_blockwise._gpu.cuda import matmul as cuda_matmul

    monkeypatch.setenv("QKIT_CACHE_DIR", str(tmp_path))
    for rows, dtype in (1, torch.float16), (16, torch.bfloat16):
        tiling = cuda_matmul.choose_tiling(rows, 8192, 2 if indices else 0, 132)
        assert nvrtc.build(cuda_matmul.source(tiling, dtype, nested, indices, indices), arch).startswith(b"\x7fELF")


@cpu_only
@on_linux
def test_triton_kernels_compile():
    from qkit_blockwise._gpu.triton import codes as triton_codes
    from qkit_blockwise._gpu.triton import int8 as triton_int8
    from qkit_blockwise._gpu.triton import matmul as triton_matmul
    from qkit_blockwise._gpu.triton import step as triton_step

    command, env = (
        [sys.executable, Path(__file__).with_name("compile_triton.py")],
        os.environ | {"TRITON_INTERPRET": "0"},
    )
    builds = [subprocess.Popen([*command, arch], env=env, stdout=subprocess.PIPE, text=True) for arch in ("80", "90")]
    modules = triton_codes, triton_int8, triton_matmul, triton_step
    kernels = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert [(set(build.communicate()[0].split()), build.returncode) for build in builds] == [(kernels, 0)] * 2


@pytest.fixture
def builds(monkeypatch):
    """Sets the builds that this processor seems to run."""

    def forget():
        for cached in (library.library, _ops._cpu_forms, _checks.warn_slow):
            cached.cache_clear()

    def pretend(*names):
        monkeypatch.setattr(library, "supported_builds", lambda: names)
        forget()

    yield pretend
    forget()


def test_an_older_processor_gets_the_build_it_can_run(builds, monkeypatch):
    builds("portable")
    assert library.library()._name.endswith("portable.so")
    monkeypatch.setenv("QKIT_CPU_BUILD", "avx512")
    builds("portable")
    with pytest.raises(ValueError, match="QKIT_CPU_BUILD must be one of 'portable', got 'avx512'"):
        qb.quantize_nf4(torch.ones(64))


def test_without_the_libraries_it_warns_once_and_gives_the_same(builds):
    x = torch.randn(300)
    want = qb.quantize_nf4(x)[0]
    builds()
    with pytest.warns(qb.SlowPathWarning, match="without GCC or Clang") as caught:
        got = qb.quantize_nf4(x)[0], qb.quantize_nf4(x)[0]
    assert len(caught) == 1
    assert_same(got, (want, want))
