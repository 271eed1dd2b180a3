import pytest
import qkit_layouts as ql
import torch
from helpers import assert_same_floats, random_bytes, random_codes
from hypothesis import given
from hypothesis import strategies as st
from qkit_layouts import reference

SHAPES = st.tuples(
    st.lists(st.integers(1, 2), max_size=2), st.sampled_from([16, 1, 37, 130]), st.sampled_from([32, 3, 68, 530])
)
VIEWS = st.sampled_from(["plain", "transposed", "offset", "strided"])


def viewed(shape, view, device):
    *batch, rows, columns = shape
    if view == "transposed":
        return random_bytes(*batch, columns, rows, device=device).mT
    if view == "offset":
        return random_bytes(*batch, rows, columns + 4, device=device)[..., 1:-3]
    return random_bytes(*shape, 2 if view == "strided" else 1, device=device)[..., 0]


def check(kind, swizzle, option, shape, axis, view, device):
    batch, rows, columns = shape
    plain = viewed((*batch, rows, columns), view, device)
    want = swizzle(plain.cpu().reshape(-1, rows, columns), option).to(device)
    plain, want = (t.transpose(-1, axis) for t in (plain, want.view(*batch, *want.shape[1:])))
    layout = kind(plain.shape, axis, option)
    assert torch.equal(layout.swizzle_data(plain), want)
    assert want.shape == layout.swizzled_shape
    assert torch.equal(layout.unswizzle_data(want), plain)
    assert torch.equal(layout.unswizzle_data(want.mT.contiguous().mT.contiguous()), plain)


@given(shape=SHAPES, axis=st.sampled_from([-1, -2]), view=VIEWS, version=st.sampled_from([3, 2]))
def test_values_of_any_shape_and_strides(backend, device, shape, axis, view, version):
    check(ql.HopperMXValueLayout, reference.swizzle_values, version, shape, axis, view, device)


@given(shape=SHAPES, axis=st.sampled_from([-1, -2]), view=VIEWS, warps=st.sampled_from([1, 2, 8]))
def test_scales_of_any_shape_and_strides(backend, device, shape, axis, view, warps):
    check(ql.HopperMXScaleLayout, reference.swizzle_scales, warps, (*shape[:2], shape[2] % 460), axis, view, device)


@pytest.mark.parametrize("kind", [ql.HopperMXValueLayout, ql.HopperMXScaleLayout])
@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_tensors(backend, device, kind, shape):
    layout = kind(shape, -1)
    swizzled = layout.swizzle_data(random_bytes(*shape, device=device))
    assert swizzled.shape == layout.swizzled_shape
    assert layout.unswizzle_data(swizzled).shape == shape


def test_the_reference_is_the_same_in_small_panels(monkeypatch):
    layout, plain = ql.HopperMXValueLayout((2, 70, 40), -1), random_bytes(2, 70, 40, device="cpu")
    swizzled = layout.swizzle_data(plain)
    monkeypatch.setattr("qkit_layouts.reference.hopper.PANEL", 2048)
    assert torch.equal(layout.swizzle_data(plain), swizzled)
    assert torch.equal(layout.unswizzle_data(swizzled), plain)


def test_layouts_are_values_with_upstreams_names():
    values, scales = ql.HopperMXValueLayout([2, 8, 4], -2), ql.HopperMXScaleLayout(torch.Size([8, 4]), 1)
    assert {values} == {ql.HopperMXValueLayout((2, 8, 4), mx_axis=1, mma_version=3)}
    assert (values.name, scales.name, scales.num_warps) == ("HOPPER_VALUE", "HOPPER_SCALE", 8)
    assert values.swizzle_block_shape([1, 64, 128]) == [1, 64, 128]


@pytest.mark.parametrize(("axis", "version", "warps"), [(1, 3, 8), (2, 3, None), (1, 2, 4)])
def test_a_weight_from_any_swizzle(device, axis, version, warps):
    plain = random_codes(2, 40, 96, device=device)
    data, scales = (t.transpose(2, axis) for t in plain)
    values, scale_layout = ql.HopperMXValueLayout(data.shape, axis, version), None
    if warps:
        scale_layout = ql.HopperMXScaleLayout(scales.shape, axis, warps)
        scales = scale_layout.swizzle_data(scales)
    weight = ql.MXFP4Weight.from_swizzled(data := values.swizzle_data(data), scales, values, scale_layout)
    assert weight.shape == (2, 40, 96)
    torch.testing.assert_close(weight.to("cpu").unpack(), plain, check_device=False)
    assert (weight.data.data_ptr() == data.data_ptr()) == (version == 3)


@pytest.mark.parametrize("mx_axis", [0, 1])
@pytest.mark.parametrize("name", ["mxfp4_to_bf16_triton", "mxfp4_to_bf16_portable"])
def test_the_device_function_decodes_every_code_under_every_scale(device, name, mx_axis):
    pytest.importorskip("triton")
    from user_kernel import decode

    data, scales = random_bytes(64, 64, device=device), torch.randperm(256, device=device).byte().view(64, 4)
    data.view(64, 4, 16)[..., :8] = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE])
    want = ql.dequantize_mx(data, scales, dtype=torch.bfloat16)
    data, scales, want = (t.transpose(1, mx_axis) for t in (data, scales, want))
    swizzled = ql.HopperMXValueLayout(data.shape, mx_axis).swizzle_data(data)
    for tile in (swizzled.contiguous(), swizzled.mT.contiguous().mT):  # whichever bytes a thread happens to load
        assert_same_floats(decode(getattr(ql, name), tile, scales, want.shape, mx_axis), want)
