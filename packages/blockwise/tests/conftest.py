"""Tests run on the CPU, or on a GPU with QKIT_TEST_DEVICE=cuda. Those that take `backend` run once per kernel set."""

import importlib
import os

import pytest
import torch
from helpers import DEVICE
from hypothesis import HealthCheck, settings
from qkit_blockwise import _ops, optim
from qkit_blockwise._runtime import native

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
MODULES = {"reference": "reference", "interpreter": "_gpu.kernels"}

quiet = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=12 if DEVICE == "cpu" else 5, **quiet)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if getattr(item.function, "on_gpu", DEVICE == "cuda") != (DEVICE == "cuda"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU" if DEVICE == "cpu" else "runs with the CPU's tests"))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    optim.GlobalOptimManager.get_instance().initialize()


@pytest.fixture(params=["reference", *native.BUILDS, "interpreter"] if DEVICE == "cpu" else ["gpu"])
def backend(request, monkeypatch):
    """Routes the public operations to one set of kernels."""
    name = request.param
    if name == "interpreter":
        pytest.importorskip("triton")
    if name in MODULES:
        kernels = importlib.import_module(f"qkit_blockwise.{MODULES[name]}")
        monkeypatch.setitem(_ops.OPS, torch.device("cpu"), kernels)
    elif name in native.BUILDS:
        assert native.supported_builds(), "the C++ kernels were not built"
        if name not in native.supported_builds():
            pytest.skip(f"this processor has no {name}")
        monkeypatch.setenv("QKIT_CPU_BUILD", name)
    native.library.cache_clear()
    yield name
    native.library.cache_clear()


@pytest.fixture(params=["tuned", "triton"] if DEVICE == "cuda" else ["any"])
def matmul_backend(request, backend, monkeypatch):
    """On a GPU, 4-bit products have kernels in CUDA and in Triton."""
    if request.param == "triton":
        monkeypatch.setattr("qkit_blockwise._gpu.cuda.few_rows.takes", lambda x, w: False)
    return backend
