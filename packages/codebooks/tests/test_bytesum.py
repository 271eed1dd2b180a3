"""Byte-sum codes and block transforms: the format, and the operations on every set of kernels."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_rows_close, random_layer, random_matrix, rel, skip_bfloat16_in_interpreter
from hypothesis import given
from hypothesis import strategies as st
from qkit_codebooks import (
    Code,
    Codebook,
    MatrixSpec,
    decode_matrix,
    grouped_trellis_linear,
    grouped_trellis_matmul,
    quantize_matrices,
    quantize_matrix,
    reference,
    rotated_matrix,
    trellis_linear,
    trellis_matmul,
    trellis_rows,
)
from qkit_codebooks._runtime.native import BUILDS

WIDTHS = [(K, V) for V in (1, 2) for K in range(1, 8 // V + 1)]


def spec_for(m, n, K=3, V=2, L=12, **options):
    return MatrixSpec(Code(L, K, V, "bytesum", 0), m, n, "blocks", **options)


def test_a_state_is_the_frame_times_the_bytes_of_its_hash():
    frame = (-1, 2, 2, 1), (2, 1, -1, 2)
    book = Codebook(16, 2, 2, "bytesum", 0, multipliers=(0xC0D64E57,), frame=frame)
    for state in 0, 1, 0x1234, 0xFFFF:
        hashed = (state * 0xC0D64E57 % 2**32).to_bytes(4, "little")
        want = [sum(f * (b - 127.5) for f, b in zip(row, hashed, strict=True)) / 256 for row in frame]
        assert book.values()[state].tolist() == want


def test_a_tile_is_in_the_order_of_exl3():
    """From its description: a state ends with its weight's bits, in 32-bit words that start at their top."""
    spec = spec_for(64, 64, K=3, V=1, L=16)
    trellis, _ = random_matrix(spec, "cpu")
    words = trellis.view(torch.int32).view(4, 8, 4, 3)[1, :, 2].flatten().tolist()  # the third tile of the second strip
    ring, decoded = "".join(f"{word % 2**32:032b}" for word in words) * 2, decode_matrix(trellis, None, spec)
    for p in range(256):
        state = int(ring[768 + 3 * (p + 1) - 16 : 768 + 3 * (p + 1)], 2)
        column, row = p // 8 % 4 * 2 + p % 2 + p // 2 % 2 * 8, p // 32 + p // 4 % 2 * 8
        assert decoded[16 + row, 32 + column] == (sum((state * 0x83DCD12D % 2**32).to_bytes(4, "little")) - 510) / 128


@pytest.mark.parametrize(("K", "V"), WIDTHS)
def test_every_width_decodes_exactly_and_multiplies(K, V, backend, device):
    spec = spec_for(70, 130, K, V, L=16 if K % 2 else 12)
    (trellis, _), x = random_matrix(spec, device), torch.randn(20, 130, device=device)
    want = reference.decode_matrix(trellis, None, spec)
    for dtype in torch.float32, torch.float16:
        assert torch.equal(decode_matrix(trellis, None, spec, dtype).float(), want)
    for rows in 1, 3, 20:
        assert_rows_close(trellis_matmul(x[:rows], trellis, None, spec), x[:rows] @ want.T)


@given(st.sampled_from(WIDTHS), st.integers(9, 16), st.integers(1, 200), st.integers(1, 200))
def test_any_stored_matrix_packs_back_to_itself(width, L, m, n):
    spec = spec_for(m, n, *width, L)
    trellis, _ = random_matrix(spec, "cpu")
    assert torch.equal(reference.pack_matrix(reference.unpack_matrix(trellis, spec), spec), trellis)
    assert torch.equal(decode_matrix(trellis, None, spec), reference.decode_matrix(trellis, None, spec))
    assert MatrixSpec.from_dict(spec.to_dict()) == spec


def sylvester(block, size):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < block:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]).double(), matrix) / 2**0.5
    return torch.block_diag(*[matrix] * (size // block))


@pytest.mark.parametrize("shape", [(128, 256), (192, 320), (50, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_layer_is_its_formula(shape, dtype, backend, device):
    skip_bfloat16_in_interpreter(backend, dtype)
    spec = spec_for(*shape)
    trellis, _, SU, SV, bias = layer = random_layer(spec, device)
    left, right = (sylvester(*each).to(device) for each in zip(spec.blocks, spec.padded_shape, strict=True))
    rotated = (left @ reference.decode_matrix(trellis, None, spec.padded()).double() @ right)[: shape[0], : shape[1]]
    assert rel(rotated_matrix(trellis, None, spec), rotated) < 1e-6
    x = torch.randn(2 * shape[1], 19, device=device, dtype=dtype)[::2].T
    for rows in 1, 19:
        want = F.linear(x[:rows].double(), SV[:, None] * rotated * SU, bias.double())
        assert_rows_close(trellis_linear(x[:rows], *layer, spec), want)
    assert trellis_linear(x[:0], *layer, spec).shape == (0, shape[0])


@pytest.mark.parametrize("shape", [(128, 192), (50, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients(shape, dtype, device):
    spec = spec_for(*shape)
    trellis, _, *scales = random_layer(spec, device)
    x, grad = (torch.randn(5, size, device=device, dtype=dtype) for size in shape[::-1])
    found = []
    for linear, kind in (trellis_linear, dtype), (reference.trellis_linear, torch.float64):
        leaves = [t.detach().requires_grad_() for t in (x.to(kind), *scales)]
        found.append(torch.autograd.grad(linear(leaves[0], trellis, None, *leaves[1:], spec), leaves, grad.to(kind)))
    assert max(map(rel, *found)) < (1e-5 if dtype == torch.float32 else 6e-3)


def stack_for(spec, experts, device):
    trellis, _, *scales = zip(*(random_layer(spec, device) for _ in range(experts)), strict=True)
    return torch.stack(trellis), None, *map(torch.stack, scales)


@pytest.mark.parametrize("shape", [(128, 192), (50, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_stacked_experts(shape, dtype, backend, device):
    spec = spec_for(*shape)
    stack, counts = stack_for(spec, 3, device), torch.tensor([2, 0, 18], device=device)
    x, gather = torch.randn(11, shape[1], device=device, dtype=dtype), torch.randperm(22, device=device)
    for ours, exact, tensors in (
        (grouped_trellis_linear, reference.grouped_trellis_linear, stack),
        (grouped_trellis_matmul, reference.grouped_trellis_matmul, stack[:2]),
    ):
        leaves = x.clone().requires_grad_(), x.double().requires_grad_()
        got, want = (
            run(leaf, *tensors, counts, spec, gather=gather, top_k=2)
            for run, leaf in zip((ours, exact), leaves, strict=True)
        )
        assert_rows_close(got, want)
        grad = torch.randn_like(got)
        assert_rows_close(
            torch.autograd.grad(got, leaves[0], grad)[0], torch.autograd.grad(want, leaves[1], grad.double())[0]
        )


@pytest.mark.parametrize("shape", [(128, 192), (50, 100)])
@pytest.mark.parametrize("kind", ["swiglu", "gpt-oss"])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_gate_before_the_experts(shape, kind, rows, device):
    spec = spec_for(*shape)
    stack, counts = stack_for(spec, 4, device), torch.tensor([1, 0, 0, rows - 1], device=device)
    x = torch.randn(rows, 2 * shape[1], device=device, dtype=torch.float16)
    gate, up = x.double().chunk(2, 1) if kind == "swiglu" else (x[:, ::2].double(), x[:, 1::2].double())
    gate, up = gate.clamp(max=1.25), up.clamp(-1.25, 1.25) + (kind == "gpt-oss")
    want = reference.grouped_trellis_linear(gate * (1.5 * gate).sigmoid() * up, *stack, counts, spec)
    for trains in False, True:
        got = grouped_trellis_linear(x.requires_grad_(trains), *stack, counts, spec, gate=(kind, 1.5, 1.25))
        assert got.requires_grad == trains
        assert_rows_close(got, want)
    if not spec.transforms_padding:
        arguments = x.detach(), kind, 1.5, 1.25, *stack, counts, spec.key, None, 1
        torch.library.opcheck(torch.ops.qkit_codebooks.gated_grouped_trellis_linear.default, arguments)


# The mean squared errors that the specification gives for its own, less searched, multipliers.
@pytest.mark.parametrize(("K", "V", "most"), [(2, 2, 0.0735), (3, 2, 0.0202), (4, 2, 0.00587), (4, 1, 0.00501)])
def test_distortion_on_gaussians(K, V, most, device):
    weight = torch.randn(256, 512, device=device)
    result = quantize_matrix(weight, None, Codebook(12, K, V, "bytesum", 0))
    assert (result.spec.layout, result.tlut) == ("blocks", None)
    assert 4.0**-K < rel(result.dequantize(), weight) ** 2 < 1.02 * most


@pytest.mark.parametrize("shape", [(128, 256), (70, 100)])
def test_the_hessian_and_the_scales_both_lower_the_error(shape, device):
    sizes = [(1.5 * torch.randn(size, device=device)).exp() for size in shape]
    weight = torch.randn(shape, device=device) * sizes[0][:, None]
    x = torch.randn(2048, shape[1], device=device) * sizes[1]
    hessian, book = x.T @ x / len(x), Codebook(12, 3, 2, "bytesum", 0)
    with_hessian, without = quantize_matrices(weight.expand(2, -1, -1), [hessian, None], book)
    unscaled = quantize_matrix(weight, hessian, book, layout="kernel")
    ours, *others = (rel(x @ each.dequantize().T, x @ weight.T) ** 2 for each in (with_hessian, without, unscaled))
    assert ours < 0.5 * min(others)


@pytest.mark.parametrize("shape", [(128, 256), (70, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_with_no_transform_over_its_rows_a_matrix_serves_lookups_and_products(shape, dtype, backend, device):
    spec = spec_for(*shape, K=6, V=1, blocks=(1, 0))
    trellis, _, SU, SV, bias = random_layer(spec, device)
    bits = reference.decode_matrix(trellis, None, spec.padded())[: shape[0]].unflatten(1, (spec.in_shards, -1))
    weight = SV[:, None] * reference.hadamard(bits).flatten(1)[:, : shape[1]] * SU
    x = torch.randn(3, shape[1], device=device, dtype=dtype)
    assert_rows_close(trellis_linear(x, trellis, None, SU, SV, bias, spec), F.linear(x.float(), weight, bias))
    torch.testing.assert_close(SV[:, None] * rotated_matrix(trellis, None, spec) * SU, weight)
    for ids in torch.randint(shape[0], (3, 5)).T, torch.tensor(shape[0] - 1).int(), torch.zeros(0, 2).long():
        torch.testing.assert_close(trellis_rows(ids.to(device), trellis, SU, SV, spec), weight[ids.to(device)])


def test_a_lookup_decodes_a_few_strips_at_a_time_and_only_its_own(monkeypatch, backend, device):
    spec, sizes = spec_for(6400, 64, blocks=(1, 64)), []
    trellis, _, SU, SV, _ = random_layer(spec, device)
    ids, weight = torch.randint(6400, (19,), device=device), SV[:, None] * rotated_matrix(trellis, None, spec) * SU
    monkeypatch.setattr("qkit_codebooks.rows._MOST_WEIGHTS", 8 * 16 * 64)
    monkeypatch.setattr(
        "qkit_codebooks.rows.decode_matrix", lambda *given: sizes.append(given[2].out_features) or decode_matrix(*given)
    )
    rows = trellis_rows(ids, trellis, SU.requires_grad_(), SV, spec)
    torch.testing.assert_close(rows, weight[ids])
    assert sizes == ([] if backend in BUILDS else [128, 128, 64])  # the C++ keeps only a tile
    torch.testing.assert_close(torch.autograd.grad(rows.sum(), SU)[0], (weight[ids] / SU).sum(0))
    torch.library.opcheck(torch.ops.qkit_codebooks.decode_rows.default, (ids, trellis, spec.key))


@pytest.mark.parametrize("wrong", [-1, 70])
def test_a_lookup_refuses_an_id_outside_the_matrix(wrong):
    trellis, _, SU, SV, _ = random_layer(spec := spec_for(70, 64, blocks=(1, 64)), "cpu")
    with pytest.raises(IndexError, match=rf"ids must lie in \[0, 70\), got {wrong}"):
        trellis_rows(torch.tensor([3, wrong]), trellis, SU, SV, spec)


@pytest.mark.parametrize("blocks", [(1, 0), (0, 0)])
def test_a_tall_matrix_is_as_good_in_parts_as_whole(blocks, monkeypatch, device):
    weight = torch.randn(8300, 50, device=device) * torch.randn(8300, 1, device=device).exp()
    weight[7], x = 0, torch.randn(512, 50, device=device) * torch.randn(50, device=device).exp()
    arguments = weight, x.T @ x / len(x), Codebook(8, 3, 1, "bytesum", 0)
    whole = quantize_matrix(*arguments, blocks=blocks)
    monkeypatch.setattr("qkit_codebooks.ldlq._MOST_ROWS", 4096)
    monkeypatch.setattr("qkit_codebooks.ldlq._PART_WEIGHTS", 1)
    parts = quantize_matrix(*arguments, blocks=blocks)
    errors = [rel(x @ each.dequantize().T, x @ weight.T) ** 2 for each in (parts, whole)]
    assert parts.spec == whole.spec
    assert not torch.equal(parts.trellis, whole.trellis)
    assert errors[0] == pytest.approx(errors[1], rel=0.1)
    assert errors[0] < 0.025
    assert parts.proxy_error == pytest.approx(whole.proxy_error, rel=0.1)
    assert bool(parts.dequantize()[7].any()) == parts.spec.mixes_rows


def test_bad_settings(device):
    code, spec = Code(12, 2, 2, "bytesum", 0), spec_for(64, 64)
    experts = torch.zeros(1, 128, device=device), *stack_for(spec, 1, device), torch.ones(1, device=device).int(), spec
    for make, message in (
        (lambda: Code(17, 2, 2, "bytesum", 0), "L of decode_mode 'bytesum'.* got 17"),
        (lambda: Code(12, 2, 2, "bytesum", 0, (1, 2)), r"one number .* got \(1, 2\)"),
        (lambda: Code(12, 2, 2, "bytesum", 0, frame=((1, 1, 1, 1),)), "V=2 rows of 4 integers"),
        (lambda: Code(12, 2, 1, "bytesum", 0, frame=((1, 1, 1, 0),)), r"an even sum.* got \[1, 1, 1, 0\]"),
        (lambda: Code(12, 2, 1, "bytesum", 0, frame=((4, 4, 1, 1),)), "between 2 and 8"),
        (lambda: Code(12, 2, 1, "lattice", 9, frame=((1, 1, 1, 1),)), "unless decode_mode is 'bytesum'"),
        (lambda: MatrixSpec(code, 64, 64, "blocks", blocks=(32, 64)), r"128 or 64, got \(32, 64\)"),
        (lambda: MatrixSpec(code, 64, 64, "blocks", blocks=(64, 1)), r"128 or 64, got \(64, 1\)"),
        (lambda: trellis_rows(torch.zeros(1).long(), *random_layer(spec, "cpu")[:3], spec), r"blocks=\(64, 64\)"),
        (lambda: MatrixSpec(code, 64, 64, "kernel", blocks=(64, 64)), "unless layout is 'blocks'"),
        (lambda: MatrixSpec(code, 64, 64, "blocks", rcp=1), "rcp in layout 'blocks'"),
        (lambda: grouped_trellis_linear(*experts, gate=("relu", 1, 1)), "kind of gate .* got 'relu'"),
        (lambda: grouped_trellis_linear(*experts, gate=("swiglu", 1, 0)), "positive limit, got 1 and 0"),
        (lambda: grouped_trellis_linear(*experts, gate="swiglu"), "gate must be a tuple"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            make()
