"""The golden vectors, and comparisons."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

_DATA = Path(__file__).parent / "data"
_CASES = json.loads((_DATA / "routing.json").read_text())["cases"]
_TENSORS = load_file(_DATA / "routing.safetensors")


def golden(kind):
    names = [name for name, case in _CASES.items() if case["kind"] == kind]
    assert names
    return pytest.mark.parametrize("name", names)


def load(name, device):
    tensors = {
        key.partition("/")[2]: t.to(device, copy=True) for key, t in _TENSORS.items() if key.startswith(f"{name}/")
    }
    return SimpleNamespace(**_CASES[name]["params"]), tensors


def assert_same(got, want):
    """Integers exactly; float32 within 1e-6 + 1e-5 relative; 16-bit floats within one unit in the last place."""
    if isinstance(got, dict):
        for key in got:
            assert_same(got[key], want[key])
    elif got.dtype in (torch.float16, torch.bfloat16):
        info = torch.finfo(got.dtype)
        torch.testing.assert_close(got, want, rtol=info.eps, atol=info.eps * info.tiny, equal_nan=True)
    else:
        rtol, atol = (1e-5, 1e-6) if got.is_floating_point() else (0, 0)
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def tables_of(data):
    tables = {"hist": data.hist, "token_offs_raw": data.token_offs_raw}
    for b in (16, 32, 64, 128):
        tables |= {f"token_offs_pad_{b}": data.token_offs_pad[b], f"block_pid_map_{b}": data.block_pid_map[b]}
    return tables


def tensors_of(triple):
    """A routing's tensors, under the names of the golden vectors."""
    data, gather, scatter = triple
    assert torch.equal(gather.src_indx, scatter.dst_indx)
    assert torch.equal(gather.dst_indx, scatter.src_indx)
    assert torch.equal(data.expt_hist, data.expt_data.hist)
    return tables_of(data.expt_data) | {
        "gate_scal": data.gate_scal,
        "gather_src": gather.src_indx,
        "gather_dst": gather.dst_indx,
    }


def strided(tensor):
    """The same values, with no stride of 1."""
    return torch.stack([tensor, tensor], dim=-1)[..., 1]
