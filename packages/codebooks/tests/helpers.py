"""The golden vectors, and random packed matrices."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from qkit_codebooks import Code, Codebook, MatrixSpec
from safetensors.torch import load_file

_DATA = Path(__file__).parent / "data"
_CASES = json.loads((_DATA / "trellis.json").read_text())["cases"]
_TENSORS = load_file(_DATA / "trellis.safetensors")

LATTICE = {K: Code(16, K, 2, "lattice", 9) for K in (2, 3, 4)}
HYB = {K: Code(16, K, 2, "quantlut_sym", 9) for K in (2, 3, 4)}


def golden(kind):
    names = [name for name, case in _CASES.items() if case["kind"] == kind]
    assert names
    return pytest.mark.parametrize("name", names)


def load(name, device):
    fields = {"tlut": None, "bias": None, "K": 1} | _CASES[name]
    return SimpleNamespace(**fields | {key: _TENSORS[f"{name}/{key}"].to(device) for key in fields["tensors"]})


def codebook_of(case):
    return Codebook(case.L, case.K, case.V, case.decode_mode, case.tlut_bits, case.tlut)


def spec_of(case):
    shape, sharding = (case.out_features, case.in_features), (int(case.rcp), int(case.tp_rank))
    return MatrixSpec.for_qtip(codebook_of(case).code, *shape, case.td_x, case.td_y, *sharding)


def random_matrix(spec, device, dtype=torch.float16):
    """Any bits are a valid matrix, so these include the spare bits of a last word."""
    code = spec.code
    trellis = torch.randint(-(2**15), 2**15, spec.trellis_shape, dtype=torch.int16).to(device)
    return trellis, torch.randn(1 << code.tlut_bits, code.V).to(device, dtype) if code.has_table else None


def random_layer(spec, device):
    m, n = spec.shape
    scales = torch.randn(n), torch.randn(m) / n**0.5, torch.randn(m)
    return *random_matrix(spec, device), *(t.to(device) for t in scales)


def rel(got, want):
    assert got.shape == want.shape
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


# Relative error of a row. A 16-bit path rounds its operands, a few values in between, and its result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 6e-3}


def assert_rows_close(got, want):
    """Element by element, against the size of each row: one wrong entry cannot hide in a norm."""
    assert got.shape == want.shape
    limit = 4 * TOLERANCE[got.dtype] * want.double().square().mean(-1, keepdim=True).sqrt()
    assert ((got.double() - want.double()).abs() <= limit).all()
    assert rel(got, want) <= TOLERANCE[got.dtype]


def skip_bfloat16_in_interpreter(backend, dtype):
    if backend == "interpreter" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter rounds to bfloat16 wrongly")
