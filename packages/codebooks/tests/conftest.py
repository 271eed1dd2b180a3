"""Tests run on the CPU, or on a GPU with QKIT_TEST_DEVICE=cuda. Those that take `backend` run once per kernel set."""

import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from qkit_codebooks import _ops, reference
from qkit_codebooks._runtime import native

DEVICE = os.environ.get("QKIT_TEST_DEVICE", "cpu")
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
BACKENDS = ["reference", *native.BUILDS, "interpreter"] if DEVICE == "cpu" else ["tuned", "triton"]

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25 if DEVICE == "cpu" else 6,  # on a GPU each example compiles a kernel
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device(DEVICE)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Routes the public operations to one set of kernels."""
    name = request.param
    if name == "reference":
        monkeypatch.setitem(_ops.OPS, torch.device("cpu"), reference)
    elif name == "interpreter":
        pytest.importorskip("triton")
        monkeypatch.setitem(_ops.OPS, torch.device("cpu"), importlib.import_module("qkit_codebooks._gpu.kernels"))
    elif name == "triton":
        monkeypatch.setattr("qkit_codebooks._runtime.nvrtc.usable", lambda device: False)
    elif name in native.BUILDS:
        assert native.supported_builds(), "the C++ kernels were not built"
        if name not in native.supported_builds():
            pytest.skip(f"this processor has no {name}")
        monkeypatch.setenv("QKIT_CPU_BUILD", name)
    native.library.cache_clear()
    yield name
    native.library.cache_clear()
