"""Tests run on the CPU, or on a GPU with QKIT_TEST_DEVICE=cuda. On the CPU, `backend` adds Triton's interpreter."""

import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from qkit_routing import _ops

DEVICE = os.environ.get("QKIT_TEST_DEVICE", "cpu")
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30 if DEVICE == "cpu" else 8,  # on a GPU each example compiles kernels
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device(DEVICE)


@pytest.fixture(params=["reference", "interpreter"] if DEVICE == "cpu" else ["triton"])
def backend(request, monkeypatch):
    if request.param == "interpreter":
        tl = pytest.importorskip("triton.language")
        # The compiler takes `1 << constant`; the interpreter lacks the operator.
        monkeypatch.setattr(tl.constexpr, "__rlshift__", lambda self, n: tl.constexpr(n << self.value), raising=False)
        monkeypatch.setitem(_ops.OPS, torch.device("cpu"), importlib.import_module("qkit_routing._gpu.kernels"))
    return request.param
