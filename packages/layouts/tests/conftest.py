"""Tests run on the CPU, or on a GPU with QKIT_TEST_DEVICE=cuda. `backend` runs a test on each form that device has."""

import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from qkit_layouts import _ops

DEVICE = os.environ.get("QKIT_TEST_DEVICE", "cpu")
ON_CPU = DEVICE == "cpu"
os.environ["TRITON_INTERPRET"] = str(int(ON_CPU))

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20 if ON_CPU else 6,  # on a GPU each one compiles kernels
    phases=[Phase.generate],  # shrinking would take minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device(DEVICE)


@pytest.fixture
def gpu(device):
    if ON_CPU:
        pytest.skip("needs a GPU")
    return device


def _use(name, monkeypatch):
    if name == "interpreter":
        pytest.importorskip("triton")
        monkeypatch.setitem(_ops.OPS, torch.device("cpu"), importlib.import_module("qkit_layouts._gpu.kernels"))
    elif name == "triton":
        monkeypatch.setattr("qkit_layouts._gpu.cuda.matmul.tiling_for", lambda *_: None)
    return name


@pytest.fixture(params=["reference", "interpreter"] if ON_CPU else ["triton"])
def backend(request, monkeypatch):
    return _use(request.param, monkeypatch)


@pytest.fixture(params=["reference", "interpreter"] if ON_CPU else ["triton", "tuned"])
def matmul_backend(request, monkeypatch):
    return _use(request.param, monkeypatch)
