"""Golden cases, and comparisons."""

import contextlib
import functools
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from qkit_blockwise import _ops, optim, reference
from safetensors.torch import load_file

DEVICE = os.environ.get("QKIT_TEST_DEVICE", "cpu")
DATA = Path(__file__).with_name("data")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # of a product's relative L2 error
_CASES = json.loads((DATA / "blockwise.json").read_text())["cases"]
_TENSORS = load_file(DATA / "blockwise.safetensors")


def golden(kind):
    """Runs a test on the `name` of each golden case of a kind."""
    return pytest.mark.parametrize("name", [name for name, case in _CASES.items() if case["kind"] == kind])


def case(name):
    """The settings of a golden case, and copies of its tensors."""
    return _CASES[name]["params"], {
        key: _TENSORS[f"{name}/{key}"].to(DEVICE, copy=True) for key in _CASES[name]["tensors"]
    }


def gpu_only(test):
    test.on_gpu = True
    return test


def cpu_only(test):
    test.on_gpu = False
    return test


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def randint8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(DEVICE)


def strided(x):
    """The same values, with gaps between them and at an odd address."""
    return torch.stack([x, x], -1)[..., 1]


def shifted(x):
    """The same values, contiguous, one element past an aligned address."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@contextlib.contextmanager
def on_reference():
    with mock.patch.dict(_ops.OPS, {torch.empty(0, device=DEVICE).device: reference}):
        yield


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_near(got, want, tolerance=None, terms=None):
    """Within the tolerance by relative L2 error, and element by element.

    A sum's error follows the size of its `terms`, so each element is judged by that and by its own size. By default the
    typical element of its row stands for the terms.
    """
    assert got.shape == want.shape
    tolerance = tolerance or TOLERANCE[got.dtype]
    error, want = got.detach().double() - want.detach().double(), want.detach().double()
    assert error.norm() <= tolerance * want.norm()
    if want.numel():
        if terms is None:
            long_rows = want.dim() and want.shape[-1] >= 16  # a short row says little of its terms
            terms = (want.square().mean(-1, keepdim=True) if long_rows else want.square().mean()).sqrt()
        assert (error.abs() <= tolerance * (want.abs() + 2 * terms).clamp(max=2 * want.abs().max())).all()


def terms_of(x, w, bias):
    """The L2 norm of the terms in each element of x wᵀ + bias."""
    return (x.double().square() @ w.double().square().T + bias.double().square()).sqrt().detach()


FAMILIES = {name: getattr(optim, name) for name in ("AdamW", "AdEMAMix", "LAMB", "Lion", "RMSprop", "Adagrad")}
FAMILIES |= {name: functools.partial(getattr(optim, name), lr=0.01, momentum=0.9) for name in ("SGD", "LARS")}


def seeded(seed, shape, dtype):
    """Sines: unlike random numbers, the stored fixtures can count on them in any release of torch."""
    return (torch.arange(torch.Size(shape).numel()).double().square() * 0.37 + seed).sin().view(shape).to(DEVICE, dtype)


def parameters(*shapes, dtype=torch.float32):
    return [torch.nn.Parameter(seeded(i, shape, dtype)) for i, shape in enumerate(shapes)]


def train(optimizer, steps, start=0):
    """Steps with gradients that depend only on the step and on each parameter's place."""
    for step in range(start, start + steps):
        for i, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            p.grad = seeded(100 + 1.3 * step + i, p.shape, p.dtype) ** 3
        optimizer.step()
    return optimizer
