"""triton_kernels, as a black box. `nox -s triton_kernels` installs it."""

import pytest
import qkit_layouts as ql
import torch
from helpers import assert_rounded, random_codes

pytestmark = pytest.mark.peer


@pytest.fixture
def peer(gpu):
    assert torch.cuda.get_device_capability() == (9, 0), "its swizzled matmul needs a Hopper GPU"
    from qkit_layouts.benchmarks import _peer

    return _peer


@pytest.mark.parametrize(("rows", "warps"), [(3, 4), (300, 8)])
def test_its_matmul_reads_our_swizzle(peer, gpu, rows, warps):
    data, scales = random_codes(1, 720, 1536, device=gpu)
    x, dense = torch.randn(rows, 1536, device=gpu).bfloat16(), ql.dequantize_mx(data, scales, dtype=torch.float32)
    got = peer.matmul(x, peer.weight_for_peer(data, scales, warps))
    assert_rounded(got.view(rows, 720), x.double() @ dense[0].double().T)


@pytest.mark.parametrize("mx_axis", [0, 1])
def test_its_device_function_agrees_with_ours(peer, gpu, mx_axis):
    from triton_kernels.tensor_details.layout_details.hopper_value import mxfp4_to_bf16_triton
    from user_kernel import decode

    data, scales = (t.transpose(1, mx_axis) for t in random_codes(64, 256, device=gpu))
    tile = (
        ql.HopperMXValueLayout(data.shape, mx_axis).swizzle_data(data),
        scales,
        (64, 256)[:: 2 * mx_axis - 1],
        mx_axis,
    )
    assert torch.equal(decode(ql.mxfp4_to_bf16_triton, *tile), decode(mxfp4_to_bf16_triton, *tile))
