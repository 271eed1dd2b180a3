import pytest
import qkit_layouts as ql
import torch
from helpers import FLOATS, assert_same_floats
from hypothesis import given
from hypothesis import strategies as st
from qkit_layouts import reference

ELEMS, MODES = ["e2m1", "e4m3", "e5m2"], ["up", "floor", "down", "mse"]


def on_last_axis(x, elem, mode, ties):
    data, scales = reference.quantize(x.cpu().reshape(x.shape[:-1].numel(), x.shape[-1], 1), elem, mode, ties)
    values = reference.dequantize(data, scales, elem, x.dtype)
    return [t.view(*x.shape[:-1], t.shape[1]).to(x.device) for t in (data, scales, values)]


@given(
    shape=st.lists(st.sampled_from([2, 6, 32, 34, 0, 70]), min_size=1, max_size=3),
    axis=st.integers(-3, 2),
    recipe=st.tuples(st.sampled_from(ELEMS), st.sampled_from(MODES), st.sampled_from(FLOATS)),
    view=st.sampled_from(["plain", "transposed", "strided"]),
)
def test_any_axis_length_and_strides(backend, device, shape, axis, recipe, view):
    (elem, mode, dtype), axis = recipe, axis % len(shape) - len(shape) * (axis < 0)
    shape = [min(size, 6) for size in shape[:-2]] + shape[-2:]
    x = (torch.randn(*shape, 2) * 2.0 ** torch.randint(-4, 4, (*shape, 2))).to(device, dtype)[..., 1]
    x = x if view == "strided" else x.mT.contiguous().mT if view == "transposed" and x.dim() > 1 else x.contiguous()
    data, scales = ql.quantize_mx(x, axis, elem=elem, scale_mode=mode)
    want = [t.movedim(-1, axis) for t in on_last_axis(x.movedim(axis, -1), elem, mode, "even")]
    assert torch.equal(data.view(torch.uint8), want[0])
    assert torch.equal(scales, want[1])
    assert_same_floats(ql.dequantize_mx(data, scales, axis, elem=elem, dtype=dtype), want[2])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("elem", "ties"), [("e2m1", "even"), ("e2m1", "away"), ("e4m3", "even"), ("e5m2", "even")])
def test_every_bfloat16_and_its_neighbours(backend, device, elem, ties, mode):
    """Midpoints, scale boundaries, subnormals, infinities and NaN, in blocks of near values and of scattered ones."""
    bits = torch.arange(1 << 16, dtype=torch.int32) << 16
    if backend == "interpreter":
        bits = bits.view(512, 128)[[*range(20), *range(120, 130), 254, 255, 256, 257, 383, 510, 511]].flatten()
    near = torch.cat([bits, bits - 1, bits + 1]).view(torch.float32)
    x = torch.cat([near, near.view(-1, 32, 4).mT.flatten(), near[:-1024:31][: len(bits) // 64 * 2]]).to(device)
    data, scales = ql.quantize_mx(x, elem=elem, scale_mode=mode, ties=ties)
    want = on_last_axis(x, elem, mode, ties)
    assert torch.equal(scales, want[1])
    assert torch.equal(data.view(torch.uint8), want[0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("elem", ["e4m3", "e5m2"])
def test_every_mxfp8_code_under_every_scale(backend, device, elem, dtype):
    every, kind = torch.arange(256, device=device).byte(), torch.float8_e4m3fn if elem == "e4m3" else torch.float8_e5m2
    powers = torch.tensor([2.0 ** (s - 127) for s in range(255)] + [torch.nan], dtype=torch.float64, device=device)
    want = (every.view(kind).double() * powers[:, None]).float().to(dtype)
    data = every.view(kind).expand(256, 256)
    assert_same_floats(ql.dequantize_mx(data, every[:, None].expand(256, 8), elem=elem, dtype=dtype), want)


@pytest.mark.parametrize("elem", ELEMS)
def test_mse_beats_every_other_scale(backend, device, elem):
    x = torch.randn(512, 32) * torch.rand(512, 1).exp()
    x[::2] = x[::2] ** 3
    data, scales = ql.quantize_mx(x.to(device), elem=elem, scale_mode="mse")
    error = (ql.dequantize_mx(data, scales, elem=elem, dtype=torch.float32).cpu().double() - x).square().sum(1)
    codes, one = torch.arange(256).byte().view(8, 32, 1), torch.full((8, 1, 1), 127).byte()
    if elem == "e2m1":
        codes = codes[:, :16]
    grid = reference.dequantize(codes, one, elem, torch.float32).nan_to_num(0, 0, 0).unique().double()
    errors = [
        (x[..., None] - grid * 2.0 ** (scales.cpu().double()[..., None] - 127 + shift)).square().amin(2).sum(1)
        for shift in range(-3, 4)
    ]
    torch.testing.assert_close(error, torch.stack(errors).amin(0), rtol=1e-12, atol=0)
    if elem == "e2m1":
        assert (scales != ql.quantize_mx(x.to(device))[1]).float().mean() > 0.2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("elem", ELEMS)
def test_a_nan_or_infinity_spoils_its_own_block(backend, device, elem, bad):
    x = torch.ones(3, 32, device=device)
    x[1, 7] = bad
    data, scales = ql.quantize_mx(x, elem=elem)
    assert scales[1] == 255
    x[1] = torch.nan
    assert_same_floats(ql.dequantize_mx(data, scales, elem=elem, dtype=torch.float32), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tiny_values_are_kept(backend, device, dtype):
    x = (torch.tensor([0.5, -1, 1.5, 2, 3, -4, 6, -0.0] * 4, dtype=torch.float64) * 2.0**-127).to(dtype).to(device)
    data, scales = ql.quantize_mx(x)
    assert scales.tolist() == [0]
    assert_same_floats(ql.dequantize_mx(data, scales, dtype=dtype), x)


def test_mxfp8_takes_an_odd_length(backend, device):
    x = torch.arange(-16.0, 17, device=device)
    assert torch.equal(ql.dequantize_mx(*ql.quantize_mx(x, elem="e4m3"), elem="e4m3", dtype=x.dtype), x)


def test_torchs_own_mx_dtypes_are_taken(device):
    data, scales = ql.quantize_mx(torch.randn(4, 64, device=device))
    typed = data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    want = ql.dequantize_mx(data, scales, dtype=torch.float32)
    assert torch.equal(ql.dequantize_mx(*typed, dtype=torch.float32), want)
    assert torch.equal(ql.MXFP4Weight.pack(*typed).dequantize(torch.float32), want)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_reference_is_the_same_in_small_panels(monkeypatch, axis):
    x = torch.randn(70, 202)
    data, scales = ql.quantize_mx(x, axis)
    values = ql.dequantize_mx(data, scales, axis, dtype=x.dtype)
    monkeypatch.setattr("qkit_layouts.reference.mx.PANEL", 64)
    torch.testing.assert_close(ql.quantize_mx(x, axis), (data, scales))
    assert torch.equal(ql.dequantize_mx(data, scales, axis, dtype=x.dtype), values)
