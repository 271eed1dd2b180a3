import pytest
import torch
from helpers import (
    HYB,
    LATTICE,
    assert_rows_close,
    golden,
    load,
    random_layer,
    random_matrix,
    rel,
    skip_bfloat16_in_interpreter,
    spec_of,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from qkit_codebooks import Code, MatrixSpec, decode_matrix, reference, trellis_linear, trellis_matmul
from qkit_codebooks.code import COMPUTED_MODES, DECODE_MODES

# Every code that has a tuned kernel takes another path through the bit fields.
TUNED = [
    *LATTICE.values(),
    *HYB.values(),
    *(Code(12, K, 2, mode, 9) for K in (2, 3, 4) for mode in ("lattice", "quantlut_sym")),
    *(Code(L, K, 1, "lattice", 9) for L, K in ((12, 5), (16, 6), (16, 7), (12, 8), (13, 2))),
    Code(15, 5, 2, "quantlut_sym", 9),
    Code(16, 3, 1, "quantlut_sym", 9),
]


def label(code):
    return f"{code.decode_mode}-L{code.L}-K{code.K}-V{code.V}"


@golden("layer")
def test_golden_layers(name, backend, device):
    case = load(name, device)
    spec = spec_of(case)
    assert spec.layout == case.layout
    if hasattr(case, "decoded"):
        assert torch.equal(decode_matrix(case.trellis, case.tlut, spec, torch.float16), case.decoded)
    half = trellis_linear(case.x, case.trellis, case.tlut, case.SU, case.SV, case.bias, spec)
    assert half.dtype == torch.float16
    assert rel(half, case.y) <= 3e-3

    inputs = {"x": case.x, "SU": case.SU, "SV": case.SV, "tlut": case.tlut}
    leaves = {key: t.float().clone().requires_grad_() for key, t in inputs.items() if t is not None}
    y = trellis_linear(leaves["x"], case.trellis, leaves.get("tlut"), leaves["SU"], leaves["SV"], case.bias, spec)
    assert rel(y, case.y) <= 1e-5
    y.backward(case.grad_y.float())
    for key, leaf in leaves.items():
        if key != "tlut" or hasattr(case, "grad_tlut"):
            assert rel(leaf.grad, getattr(case, f"grad_{key}")) <= 1e-5


@st.composite
def specs(draw):
    mode = draw(st.sampled_from(DECODE_MODES))
    V = draw(st.integers(1, 2 if mode in ("lattice", "bytesum") else 1 if mode in COMPUTED_MODES else 4))
    K = draw(st.integers(1, 8 // V))
    L = draw(st.integers(K * V + 1, {"lut": 12, "bytesum": 16}.get(mode, 24)))
    Q = 0 if mode in COMPUTED_MODES else L if mode == "lut" else draw(st.integers(1, 11))
    tile = ("plain", draw(st.integers(1, 9)), V * draw(st.integers(1, 7)))
    if V != 3 and draw(st.booleans()):
        tile = (draw(st.sampled_from(("kernel", "blocks") if L <= 16 else ("kernel",))), 16, 16)
    assume(tile[1] * tile[2] * K >= L)
    return MatrixSpec(Code(L, K, V, mode, Q), draw(st.integers(1, 70)), draw(st.integers(1, 70)), *tile)


@given(specs(), st.sampled_from([1, 9, 20]))
def test_any_code_shape_and_layout(backend, device, spec, batch):
    trellis, tlut = random_matrix(spec, device, torch.float32)
    dense = reference.decode_matrix(trellis, tlut, spec)
    assert torch.equal(decode_matrix(trellis, tlut, spec), dense)
    x = torch.randn(batch, spec.in_features).to(device)
    # A product may take `mul1`'s weights before their rounding to float16.
    rounding = 2**-11 * (x.abs() @ dense.abs().T).max().item() * (spec.code.decode_mode == "mul1")
    torch.testing.assert_close(trellis_matmul(x, trellis, tlut, spec), x @ dense.T, rtol=1e-5, atol=5e-5 + rounding)
    assert MatrixSpec.from_dict(spec.to_dict()) == spec
    states = reference.unpack_matrix(trellis, spec)
    assert torch.equal(reference.unpack_matrix(reference.pack_matrix(states, spec), spec), states)


@pytest.mark.parametrize("code", TUNED, ids=label)
def test_tuned_codes(backend, device, code):
    spec = MatrixSpec(code, 70, 90)
    trellis, tlut = random_matrix(spec, device)
    dense = reference.decode_matrix(trellis, tlut, spec)
    assert torch.equal(decode_matrix(trellis, tlut, spec, torch.float16), dense.half())
    x = torch.randn(3, 90).to(device, torch.float16)
    assert_rows_close(trellis_matmul(x, trellis, tlut, spec), x.double() @ dense.double().T)


# Both sides of each change of kernel: 8 rows on the CPU; 8, 16, 32 and the switch to a dense product on the GPU.
@pytest.mark.parametrize("batch", [1, 8, 9, 16, 17, 33, 96, 97])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_batches_and_dtypes(backend, device, dtype, batch):
    skip_bfloat16_in_interpreter(backend, dtype)
    if backend == "interpreter" and batch not in (1, 17):
        pytest.skip("slow, and no other path")
    spec = MatrixSpec(LATTICE[3], 40, 176)
    layer, x = random_layer(spec, device), torch.randn(batch, 176).to(device, dtype)
    for run, exact in ((trellis_matmul, reference.trellis_matmul), (trellis_linear, reference.trellis_linear)):
        arguments = (*(layer if run is trellis_linear else layer[:2]), spec)
        y = run(x, *arguments)
        assert y.dtype == dtype
        assert_rows_close(y, exact(x.double(), *arguments))


# Long rows wrap a warp's ring of copies; tall matrices give a block several strips, the last block fewer.
# The last shape has the CUDA transform on both sides.
@pytest.mark.parametrize("shape", [(64, 5632), (4256, 2304), (11008, 544), (28672, 96), (4096, 16384)])
@pytest.mark.parametrize("batch", [1, 13, 40])
def test_large_shapes(backend, device, shape, batch):
    if backend in ("reference", "interpreter", "portable") or (device.type == "cpu" and shape[1] > 8192):
        pytest.skip("the same path as for small shapes")
    spec = MatrixSpec(LATTICE[4], *shape)
    layer, x = random_layer(spec, device), torch.randn(batch, shape[1]).to(device, torch.float16)
    y = trellis_linear(x, *layer, spec)
    assert_rows_close(y, reference.trellis_linear(x.double(), *layer, spec))
    assert torch.equal(y, trellis_linear(x, *layer, spec))


@pytest.mark.parametrize(("rcp", "n"), [(0, 128), (1, 128), (2, 128), (0, 8192)])
def test_rows_of_any_size_keep_their_precision(backend, device, rcp, n):
    skip_bfloat16_in_interpreter(backend, torch.bfloat16)
    spec = MatrixSpec(LATTICE[2], 96, n, rcp=rcp, tp_rank=4)
    *layer, _ = random_layer(spec, device)
    x = torch.randn(3, n) * torch.tensor([1e-20, 1, 1e20])[:, None]
    x[:, 64:] *= 1000
    x = x.to(device, torch.bfloat16)
    expected = reference.trellis_linear(x.double(), *layer, None, spec)
    assert_rows_close(trellis_linear(x, *layer, None, spec), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fault_7_any_batch_and_shape_has_gradients(backend, device, dtype):
    spec = MatrixSpec(HYB[2], 48, 40)
    trellis, *floats = random_layer(spec, device)
    grad = torch.randn(1, 48).to(device, dtype)
    leaves = [t.requires_grad_() for t in (torch.randn(1, 40).to(device, dtype), *(t.float() for t in floats))]
    wide = [t.detach().double().requires_grad_() for t in leaves]
    for run, exact, count in (
        (trellis_matmul, reference.trellis_matmul, 2),
        (trellis_linear, reference.trellis_linear, 5),
    ):
        got = torch.autograd.grad(run(leaves[0], trellis, *leaves[1:count], spec), leaves[:count], grad)
        want = torch.autograd.grad(exact(wide[0], trellis, *wide[1:count], spec), wide[:count], grad.double())
        for a, b in zip(got, want, strict=True):
            assert rel(a, b) <= (1e-5 if dtype == torch.float32 else 1e-3)


def test_fault_8_nothing_is_remembered_between_calls(backend, device):
    spec, x = MatrixSpec(HYB[2], 32, 32), torch.randn(1, 32).to(device, torch.float16)
    layer = random_layer(spec, device)
    first, expected = trellis_linear(x, *layer, spec), reference.trellis_linear(x.double(), *layer, spec)
    layer[0].neg_(), layer[1].mul_(2)
    assert_rows_close(trellis_linear(x, *layer, spec), reference.trellis_linear(x.double(), *layer, spec))
    assert_rows_close(first, expected)


def test_fault_12_strided_input_and_float32_bias(backend, device):
    spec = MatrixSpec(HYB[4], 32, 64)
    layer = random_layer(spec, device)
    x = torch.randn(64, 3, 2).to(device, torch.float16).permute(2, 1, 0)
    strided = [torch.stack([t, t], dim=-1)[..., 1] for t in layer]
    offset = [torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape) for t in (x, *layer)]
    expected = reference.trellis_linear(x.double(), *layer, spec)
    for arguments in ((x, *strided), offset):
        y = trellis_linear(*arguments, spec)
        assert y.dtype == torch.float16
        assert_rows_close(y, expected)
        assert_rows_close(trellis_matmul(*arguments[:3], spec), reference.trellis_matmul(x.double(), *layer[:2], spec))


def test_empty_batch(backend, device):
    spec = MatrixSpec(HYB[2], 32, 64)
    layer, x = random_layer(spec, device), torch.empty(2, 0, 64, device=device, requires_grad=True)
    y = trellis_linear(x, *layer, spec) + trellis_matmul(x, *layer[:2], spec)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((2, 0, 32), x.shape)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(1, 33), r"x must have shape \[..., in_features=32\], got \[1, 33\]"),
        (0, torch.zeros(1, 32, device="meta"), r"trellis must be on the device of x \(meta\), got cpu"),
        (1, torch.zeros(3, 32, dtype=torch.int16), r"trellis must have shape \[4, 32\], got \[3, 32\]"),
        (1, torch.zeros(4, 32), r"trellis must be int16, got torch.float32"),
        (2, None, "tlut must be a tensor, got NoneType"),
        (2, torch.zeros(256, 2), r"tlut must have shape \[512, 2\], got \[256, 2\]"),
        (3, torch.zeros(31), r"SU must have shape \[32\], got \[31\]"),
        (5, torch.zeros(1), r"bias must have shape \[32\], got \[1\]"),
    ],
)
def test_tensors_that_do_not_fit_never_reach_a_kernel(place, value, message):
    spec = MatrixSpec(HYB[2], 32, 32)
    arguments = [torch.zeros(1, 32), *random_layer(spec, "cpu")]
    arguments[place] = value
    with pytest.raises((TypeError, ValueError), match=message):
        trellis_linear(*arguments, spec)


def test_impossible_specs():
    with pytest.raises(ValueError, match="multiples of 32 and 32, got 48 and 64"):  # fault 7
        MatrixSpec.for_qtip(HYB[2], 48, 64, 16, 16)
    with pytest.raises(ValueError, match="in_features must be a multiple of tp_rank=8 when rcp=1, got 36"):
        MatrixSpec(HYB[2], 32, 36, rcp=1)
    with pytest.raises(ValueError, match="layout 'kernel' needs td_x = td_y = 16, got 8 and 32"):
        MatrixSpec(HYB[2], 32, 32, "kernel", 8, 32)
    with pytest.raises(ValueError, match=r"in_transform must be 'hartley' .* got 'hadamard'"):
        MatrixSpec.from_dict(MatrixSpec(HYB[2], 32, 2880).to_dict() | {"in_transform": "hadamard"})
