"""Encoding and decoding: every kernel against the reference, and the inputs that have broken other libraries."""

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, DTYPES, assert_near, assert_same, on_reference, randn, shifted, strided
from hypothesis import given
from hypothesis import strategies as st

KINDS = ["8bit", "nf4", "fp4"]


def round_trip(x, kind, blocksize=64, nested=False, code=None):
    if kind == "8bit":
        codes, state = qb.quantize_blockwise(x, code, blocksize=blocksize, nested=nested)
        return codes, state.absmax, qb.dequantize_blockwise(codes, state)
    codes, state = qb.quantize_4bit(x, blocksize=blocksize, compress_statistics=nested, quant_type=kind)
    return codes, state.absmax, qb.dequantize_4bit(codes, state)


def matches_reference(x, *arguments, **options):
    got = round_trip(x, *arguments, **options)
    with on_reference():
        assert_same(got, round_trip(x, *arguments, **options))
    return got


@pytest.mark.parametrize("kind", KINDS)
@given(
    count=st.integers(0, 9000),
    power=st.integers(5, 12),
    dtype=st.sampled_from(DTYPES),
    nested=st.booleans(),
    layout=st.sampled_from([torch.clone, strided, shifted]),
)
def test_kernels_match_the_reference(backend, kind, count, power, dtype, nested, layout):
    x = (randn(count) * (2 * randn(count)).exp()).clamp(-6e4, 6e4).to(dtype)
    assert matches_reference(layout(x), kind, 2**power, nested)[2].shape == x.shape


@pytest.mark.parametrize("blocksize", [1, 3, 100, 129, 1000, 8192, 8193, 2**33])
def test_8bit_blocks_of_any_size(backend, blocksize):
    matches_reference(randn(17_001 if blocksize > 3 else 700, dtype=torch.bfloat16), "8bit", blocksize, nested=True)


@pytest.mark.parametrize("kind", KINDS)
def test_enough_values_for_several_threads(backend, kind):
    matches_reference(randn(24, 4096, dtype=torch.bfloat16), kind, 4096 if kind == "8bit" else 64)


@pytest.mark.parametrize("kind", ["8bit", "unsigned", "nf4", "fp4"])
def test_each_code_is_the_nearest_and_ties_go_down(backend, kind):
    table = qb.get_4bit_type(kind) if kind[-1] == "4" else qb.create_dynamic_map(kind == "8bit")
    values = table.sort().values
    midpoints = (values[1:] + values[:-1]) / 2
    sweep = torch.cat([torch.logspace(-8, 0, 500), torch.linspace(0, 1, 400)])
    x = torch.cat([values, midpoints, midpoints.nextafter(values[1:]), midpoints.nextafter(values[:-1]), sweep, -sweep])
    decoded = round_trip(
        x.to(DEVICE), kind if kind[-1] == "4" else "8bit", 4096, code=table if kind == "unsigned" else None
    )[2]
    assert_same(decoded.cpu(), values[(midpoints < x[:, None]).sum(1)])


@pytest.mark.parametrize("shape", ["linear", "crowded", "wide", "shuffled"])
def test_custom_tables(backend, shape):
    table = torch.linspace(-1, 1, 256)
    table = {
        "linear": table,
        "crowded": 0.5 + table / 1e3,
        "wide": 2.55 * table + 0.01,
        "shuffled": table[torch.randperm(256)],
    }[shape]
    x = torch.cat([randn(3000).tanh(), 0.5 + randn(1000) / 1e3, torch.ones(1, device=DEVICE)])
    decoded = matches_reference(x, "8bit", 4096, code=table)[2]
    assert ((decoded - x).abs() <= (table.to(DEVICE) - x[:, None]).abs().amin(1) + 1e-6).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_value_that_is_not_finite_spoils_only_its_block(backend, kind, bad, dtype):
    x = randn(4, 64, dtype=dtype)
    clean = round_trip(x, kind)[2]
    x[2, 5] = bad
    decoded = matches_reference(x, kind)[2]
    assert not decoded[2].isfinite().any()
    assert_same(decoded[[0, 1, 3]], clean[[0, 1, 3]])


def test_with_nested_scales_it_spoils_only_its_group(backend):
    x = randn(512, 32)
    x[300, 0] = torch.nan
    decoded = round_trip(x, "nf4", 32, nested=True)[2]
    assert not decoded[300].isfinite().any()
    assert_near(decoded[:256], x[:256], 0.12)


@pytest.mark.parametrize("kind", KINDS)
def test_zero_subnormal_and_huge_blocks(backend, kind):
    sizes = torch.tensor([0, 1e-44, 1e-40, 2**-128, 3e-39, 1e-38, 1, 3e38]).repeat_interleave(16)
    x = (torch.rand(128, 64) * 2 - 1).index_fill(1, torch.tensor(0), 1) * sizes[:, None]
    decoded = matches_reference(x.to(DEVICE), kind)[2].cpu()
    assert ((decoded.double() - x).abs() <= 0.17 * sizes[:, None].double() + 1.5e-45).all()
    assert not decoded[:16].any()


def test_float16_subnormals_round_as_torch_does(backend):
    scales = torch.logspace(-9, 5.5, 64, device=DEVICE)
    codes = torch.arange(256, device=DEVICE).byte().repeat(64)
    halves = qb.dequantize_blockwise(codes, absmax=scales, blocksize=256, out=codes.half())
    assert_same(halves, (scales[:, None] * qb.create_dynamic_map().to(DEVICE)).half().flatten())
    matches_reference(halves, "8bit", 256)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (2,), (1, 2), (2, 1), (10,), (3, 5, 7)])
@pytest.mark.parametrize("kind", KINDS)
def test_shapes_come_back(backend, kind, shape):
    x = randn(*shape)
    assert_near(round_trip(x, kind, nested=True)[2], x, 0.25)


def test_blocks_follow_the_logical_order(backend):
    x = randn(33, 70).T
    assert_same(round_trip(x, "nf4"), round_trip(x.contiguous(), "nf4"))


@pytest.mark.parametrize("storage", [torch.int8, torch.bfloat16, torch.float16, torch.float32])
def test_storage_only_reinterprets_bytes(storage):
    x = randn(16, 64)
    (plain, state), (packed, _) = qb.quantize_nf4(x), qb.quantize_nf4(x, quant_storage=storage)
    assert (packed.dtype, packed.shape) == (storage, (512 // storage.itemsize, 1))
    assert_same(packed.view(torch.uint8).flatten(), plain.flatten())
    assert_same(qb.dequantize_nf4(packed.t(), state), qb.dequantize_nf4(plain, state).T)


def test_low_nibble_first(backend):
    packed, state = qb.quantize_fp4(randn(7, 33))
    assert_same(
        qb.dequantize_4bit(packed << 4 | packed >> 4, state, low_nibble_first=True), qb.dequantize_fp4(packed, state)
    )


def test_results_go_into_the_tensors_given():
    x = randn(6, 64)
    want, state = qb.quantize_nf4(x)
    out, absmax, values = torch.zeros_like(want), torch.zeros_like(state.absmax), torch.zeros_like(x)
    packed, again = qb.quantize_nf4(x, absmax, out)
    assert packed is out
    assert again.absmax is absmax
    assert qb.dequantize_nf4(out, absmax=absmax, out=values) is values
    assert_same(values, qb.dequantize_4bit(want, state))


def test_a_state_shares_no_table():
    x = randn(64)
    want = round_trip(x, "nf4")
    qb.quantize_nf4(x)[1].code.zero_()
    assert_same(round_trip(x, "nf4"), want)


def altered(state, **fields):
    vars(state).update(fields)
    return state


REFUSALS = {
    "A must have dtype": lambda x, q, s: qb.quantize_4bit(x.double()),
    "A must be a tensor": lambda x, q, s: qb.quantize_blockwise([1.0]),
    "blocksize must be one of .* got 48": lambda x, q, s: qb.quantize_4bit(x, blocksize=48),
    "blocksize must be an integer of at least 1, got 0": lambda x, q, s: qb.quantize_blockwise(x, blocksize=0),
    "quant_type must be one of": lambda x, q, s: qb.quantize_4bit(x, quant_type="int4"),
    "needs a multiple of 2 bytes, got 3": lambda x, q, s: qb.quantize_4bit(x[0, :6], quant_storage=torch.bfloat16),
    r"code must have shape \[256\]": lambda x, q, s: qb.quantize_blockwise(x, s.code),
    "out must have shape": lambda x, q, s: qb.quantize_4bit(x, out=q[1:]),
    "needs 256 bytes of codes, got 255": lambda x, q, s: qb.dequantize_4bit(q[1:], s),
    "absmax must have 8 elements, got 7": lambda x, q, s: qb.dequantize_4bit(q, altered(s, absmax=s.absmax[1:])),
    "absmax must have dtype torch.float32": lambda x, q, s: qb.dequantize_4bit(q, altered(s, state2=None, offset=None)),
    "state2.absmax must have 2 elements": lambda x, q, s: qb.dequantize_4bit(
        q, altered(s, state2=altered(s.state2, blocksize=4))
    ),
    "offset must be a tensor": lambda x, q, s: qb.dequantize_4bit(q, altered(s, offset=None)),
    "code must have 16 elements": lambda x, q, s: qb.dequantize_4bit(q, altered(s, code=s.code[:8])),
    "code must have 256 elements": lambda x, q, s: qb.dequantize_blockwise(q, s),
    "each size in quant_state.shape": lambda x, q, s: qb.dequantize_4bit(q, altered(s, shape=(-8, -64))),
    "quant_type must be left out": lambda x, q, s: qb.dequantize_fp4(q, s),
    "both absmax and out": lambda x, q, s: qb.dequantize_4bit(q),
    "quant_state or absmax": lambda x, q, s: qb.dequantize_blockwise(q),
    "nested=True needs": lambda x, q, s: qb.dequantize_blockwise(q, absmax=x[0, :1], nested=True),
    "total_bits": lambda x, q, s: qb.create_dynamic_map(total_bits=4),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    x = randn(8, 64)
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message](x, *qb.quantize_nf4(x, compress_statistics=True))
