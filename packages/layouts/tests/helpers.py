"""The golden vectors, random weights, and a float64 matmul that shares no code with the package's."""

import json
from pathlib import Path

import pytest
import qkit_layouts as ql
import torch
from safetensors.torch import load_file

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
_DATA = Path(__file__).parent / "data"
_CASES = json.loads((_DATA / "mx.json").read_text())["cases"]
_TENSORS = load_file(_DATA / "mx.safetensors")


def golden(kind):
    names = [name for name, case in _CASES.items() if case["kind"] == kind]
    assert names
    return pytest.mark.parametrize("name", names)


def case(name, device):
    """Its parameters, and its tensors by name."""
    return dict(_CASES[name]["params"]), {t: _TENSORS[f"{name}/{t}"].to(device) for t in _CASES[name]["tensors"]}


def assert_same_floats(got, want):
    """Equal, the sign of zero included; any NaN equals any other."""
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())


def random_bytes(*shape, device, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


def random_codes(*shape, device):
    """Plain data and scales for a weight of this shape, whose values are about 0.1."""
    *rows, k = shape
    return random_bytes(*rows, k // 2, device=device), random_bytes(
        *rows, -(-k // 32), device=device, low=120, high=124
    )


def random_weight(*shape, device):
    """Packed, and dense in float64."""
    data, scales = random_codes(*shape, device=device)
    return ql.MXFP4Weight.pack(data, scales), ql.dequantize_mx(data, scales, dtype=torch.float32).double()


def grouped_by_hand(x, dense, counts, *, gather=None, top_k=1, bias=None, activation=None, gate_weights=None):
    rows = (x if gather is None else x[gather.long() // top_k]).double()
    live = int(counts.sum())
    parts = rows[:live].split(counts.tolist())
    z = torch.cat([part @ dense[e].T + (0 if bias is None else bias[e].double()) for e, part in enumerate(parts)])
    if activation == "swiglu":
        z = torch.nn.functional.silu(z[:, : z.shape[1] // 2]) * z[:, z.shape[1] // 2 :]
    elif activation == "gpt-oss":
        gate, up = z[:, ::2].clamp(max=7), z[:, 1::2].clamp(-7, 7)
        z = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if gate_weights is not None:
        z = z * gate_weights[:live, None].double()
    return torch.cat([z, z.new_zeros(len(rows) - live, z.shape[1])])


def assert_rounded(got, want, noise=2e-5):
    """Each element is within one rounding to its dtype, plus float32 sums' `noise` as a share of the largest."""
    largest = want.abs().nan_to_num(0, 0, 0).max().item() if want.numel() else 0
    rtol = torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(got.double(), want.double(), rtol=rtol, atol=noise * largest, equal_nan=True)
