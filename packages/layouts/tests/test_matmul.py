import dataclasses

import pytest
import qkit_layouts as ql
import torch
from helpers import FLOATS, assert_rounded, grouped_by_hand, random_bytes, random_codes, random_weight
from hypothesis import given
from hypothesis import strategies as st

ACTIVATIONS = [None, "swiglu", "gpt-oss"]


def layer(counts, n, k, dtype, device, activation, spare=0):
    """x, a weight, its dense twin, counts, and every option. The `spare` last rows are of no expert."""
    rows, (weight, dense) = sum(counts) + spare, random_weight(len(counts), n, k, device=device)
    gather = torch.randperm(rows + rows % 2, device=device)[:rows]
    gather[rows - spare :] = -1
    options = {
        "gather": gather,
        "top_k": 2,
        "bias": (torch.randn(len(counts), n, device=device) * 4).to(dtype),  # large enough to reach the limits
        "activation": activation,
        "gate_weights": torch.rand(rows, device=device),
    }
    x = torch.randn(-(-rows // 2), k, device=device).to(dtype)
    return x, weight, dense, torch.tensor(counts, device=device), options


@given(
    rows=st.sampled_from([(), (1,), (2, 9), (70,)]),
    n=st.sampled_from([16, 1, 50, 132]),
    k=st.sampled_from([64, 2, 96, 150, 352]),
    dtype=st.sampled_from(FLOATS),
)
def test_dense_of_any_shape_and_strides(matmul_backend, device, rows, n, k, dtype):
    weight, dense = random_weight(n, k, device=device)
    x, bias = torch.randn(*rows, k + 1).to(device, dtype)[..., 1:], torch.randn(n, 2).to(device, dtype)[:, 0]
    got = ql.mxfp4_matmul(x, weight, bias)
    assert got.dtype == dtype
    assert_rounded(got, x.double() @ dense.T + bias)


@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 5, 33]), min_size=1, max_size=5),
    shape=st.tuples(st.sampled_from([32, 6, 160]), st.sampled_from([64, 96, 70])),
    dtype=st.sampled_from(FLOATS),
    activation=st.sampled_from(ACTIVATIONS),
    spare=st.sampled_from([3, 0]),
)
def test_grouped_with_every_option(matmul_backend, device, counts, shape, dtype, activation, spare):
    x, weight, dense, counts, options = layer(counts, *shape, dtype, device, activation, spare)
    options["gate_weights"][int(counts.sum()) :] = torch.nan
    assert_rounded(ql.grouped_mxfp4_matmul(x, weight, counts, **options), grouped_by_hand(x, dense, counts, **options))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("most", [2, 12, 30, 64, 130, 250, 700])
def test_each_tile_size_with_several_tiles_for_a_block(gpu, matmul_backend, most, activation):
    counts = [0, *torch.randint(0, most + 1, (68,)).tolist(), most]  # more experts than one scan of a warp takes
    x, weight, dense, counts, options = layer(counts, 736, 1504, torch.bfloat16, gpu, activation, spare=most)
    got = ql.grouped_mxfp4_matmul(x, weight, counts, **options)
    assert_rounded(got, grouped_by_hand(x, dense, counts, **options))
    assert torch.equal(got, ql.grouped_mxfp4_matmul(x, weight, counts, **options))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 16, 31, 64, 128, 256, 3000])
def test_each_dense_tile_size(gpu, matmul_backend, rows, dtype):
    weight, dense = random_weight(5760, 2880, device=gpu)
    x = torch.randn(rows, 2880, device=gpu).to(dtype)
    assert_rounded(ql.mxfp4_matmul(x, weight), x.double() @ dense.T)


@pytest.mark.parametrize(("k", "warps"), [(2880, 8), (1504, 4), (1504, 1), (70, 1)])
def test_padding_changes_nothing(matmul_backend, device, k, warps):
    data, scales = random_codes(2, 20, k, device=device)
    if k % 32:  # a real scale under which the padding's codes would overflow
        data[..., k // 32 * 16 :], scales[..., -1] = 0, 254
    values, scale_layout = ql.HopperMXValueLayout(data.shape, -1), ql.HopperMXScaleLayout(scales.shape, -1, warps)
    clean = ql.MXFP4Weight.from_swizzled(
        values.swizzle_data(data), scale_layout.swizzle_data(scales), values, scale_layout
    )
    padding = ~values.swizzle_data(torch.full_like(data, 255)), ~scale_layout.swizzle_data(torch.full_like(scales, 255))
    dirty = dataclasses.replace(clean, data=clean.data | padding[0], scales=clean.scales | padding[1])
    x, counts = torch.randn(5, k, device=device).bfloat16().requires_grad_(), torch.tensor([0, 5], device=device)
    dense = clean.dequantize(torch.float32)[1].double()
    got = ql.grouped_mxfp4_matmul(x, dirty, counts)
    assert_rounded(got, x.double() @ dense.T)
    assert_rounded(torch.autograd.grad(got, x, got.detach())[0], got.double() @ dense)


@pytest.mark.parametrize("rows", [8, 64])
def test_every_scale_byte(matmul_backend, device, rows):
    """Row S of the weight has scale S throughout, and x picks out single weights."""
    k = 64 if matmul_backend == "interpreter" else 1024
    data, scales = random_bytes(256, k // 2, device=device), torch.arange(256, device=device).byte()[:, None]
    data[253:] &= 0x99  # no overflow
    weight, picked = ql.MXFP4Weight.pack(data, scales.expand(256, k // 32)), torch.randperm(k)[:rows]
    dense = weight.dequantize(torch.float32)[:, picked]
    assert dense[0].any()
    for factor, half in ((2.0**40, slice(0, 128)), (2.0**-40, slice(128, 256))):
        got = ql.mxfp4_matmul(torch.eye(k, device=device)[picked].bfloat16() * factor, weight)
        torch.testing.assert_close(got.T[half].float(), dense[half] * factor, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [8, 64, 200])
def test_every_scale_byte_in_float16(matmul_backend, device, rows):
    """Most weights are outside float16's range, and those of a row's even blocks inside it."""
    k = 96 if matmul_backend == "interpreter" else 1056
    scales = torch.arange(256, device=device).byte()[:, None].repeat(1, k // 32)
    scales[:, 2::2], data = 120, random_bytes(256, k // 2, device=device)
    data[253:] &= 0x99
    weight, picked = ql.MXFP4Weight.pack(data, scales), torch.randint(k, (rows,))
    dense = weight.dequantize(torch.float32).double()
    for factor in (2.0**15, 1.0, 2.0**-20):
        x = (torch.eye(k, device=device)[picked] * factor * (1 + torch.rand(rows, 1, device=device) * 0.9)).half()
        torch.testing.assert_close(
            ql.mxfp4_matmul(x, weight), (x.double() @ dense.T).half(), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_stay_in_their_rows(matmul_backend, device, dtype):
    x, weight, dense, counts, _ = layer([3, 3], 32, 96, dtype, device, None)
    x = torch.cat([x, x])
    x[1, 95], x[3, 0] = torch.nan, torch.inf
    assert_rounded(ql.grouped_mxfp4_matmul(x, weight, counts), grouped_by_hand(x, dense, counts))
    gated = ql.grouped_mxfp4_matmul(x, weight, counts, activation="gpt-oss")
    assert gated[1].isnan().all()
    assert gated[[0, 2, 4, 5]].isfinite().all()


@pytest.mark.parametrize("activation", ["swiglu", "gpt-oss"])
def test_alpha_and_limit_are_used(matmul_backend, device, activation):
    x, weight, dense, counts, _ = layer([8], 32, 64, torch.float32, device, None)
    z = x.double() @ dense[0].T
    gate, up = z.chunk(2, 1) if activation == "swiglu" else (z[:, ::2], z[:, 1::2])
    gate, up = gate.clamp(max=0.5), up.clamp(-0.5, 0.5) + (activation == "gpt-oss")
    got = ql.grouped_mxfp4_matmul(x, weight, counts // 2, activation=activation, alpha=3, limit=0.5)
    assert_rounded(got, gate * torch.sigmoid(3 * gate) * up)


@pytest.mark.parametrize(("experts", "rows", "n", "k"), [(2, 0, 32, 64), (2, 4, 0, 64), (2, 4, 32, 0), (0, 4, 32, 64)])
def test_empty_tensors(matmul_backend, device, experts, rows, n, k):
    weight, x = random_weight(experts, n, k, device=device)[0], torch.ones(rows, k, device=device, requires_grad=True)
    counts, bias = torch.full((experts,), rows // 2, device=device), torch.ones(experts, n, device=device)
    got = ql.grouped_mxfp4_matmul(x, weight, counts, bias=bias)
    assert torch.equal(got, torch.full((rows, n), float(experts > 0), device=device))
    assert torch.equal(torch.autograd.grad(got.sum(), x)[0], torch.zeros_like(x))


def test_indices_out_of_range_do_no_harm(matmul_backend, device):
    """The op itself, since the function refuses these on the CPU."""
    weight, dense = random_weight(4, 32, 64, device=device)
    x = torch.randn(3, 64, device=device).bfloat16()
    counts, gather = torch.tensor([-5, 2, 2**40, 2**31 - 1]), torch.tensor([5, -1, 6, 2**32, 0])
    tensors = weight.data, weight.scales, counts.to(device), gather.to(device), None, None
    got = torch.ops.qkit_layouts.matmul(x, *tensors, 32, 1, 2, 0, 1.0, 1.0, x.dtype)
    assert got[1:4].isnan().all()
    assert_rounded(got[::4], torch.stack([dense[1] @ x[2].double(), dense[2] @ x[0].double()]))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "noise"), [(torch.float32, 2e-5), (torch.bfloat16, 6e-3), (torch.float16, 8e-4)])
def test_gradients(matmul_backend, device, activation, dtype, noise):
    """In 16 bits, the gradient of the sums is rounded once on its way, as it would be between two modules."""
    x, weight, dense, counts, options = layer([7, 0, 34], 96, 96, dtype, device, activation, spare=3)
    leaves = [t.requires_grad_() for t in (x, options["bias"], options["gate_weights"])]
    got = ql.grouped_mxfp4_matmul(x, weight, counts, **options)
    wide, grad = [t.detach().double().requires_grad_() for t in leaves], torch.randn_like(got)
    want = grouped_by_hand(wide[0], dense, counts, **options | {"bias": wide[1], "gate_weights": wide[2]})
    for ours, true in zip(torch.autograd.grad(got, leaves, grad), torch.autograd.grad(want, wide, grad), strict=True):
        assert_rounded(ours, true, noise)


def test_dense_gradients_of_first_and_second_order(matmul_backend, device):
    weight, dense = random_weight(70, 96, device=device)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 40, 96), (70,))]

    def gradients(y):
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return *first, torch.autograd.grad(first[0].square().sum(), leaves[0])[0]

    want = gradients(leaves[0].double() @ dense.T + leaves[1])
    for ours, true in zip(gradients(ql.mxfp4_matmul(leaves[0], weight, leaves[1])), want, strict=True):
        assert_rounded(ours, true)


def test_the_cpu_never_holds_a_dense_weight():
    weight, dense = random_weight(4100, 2048, device="cpu")
    x = torch.randn(2, 2048, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        y = ql.mxfp4_matmul(x, weight)
        y.backward(y.detach())
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= dense.numel() * 4 // 8
    assert_rounded(y, x.double() @ dense.T)
    assert_rounded(x.grad, y.double() @ dense)
