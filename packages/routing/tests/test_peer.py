"""triton_kernels, as a black box. `nox -s triton_kernels` installs it."""

import pytest
import qkit_routing as qr
import torch


@pytest.mark.peer
@pytest.mark.parametrize("tokens", [3, 300])
def test_matmul_ogs_takes_our_routing(device, tokens):
    from triton_kernels import routing as theirs
    from triton_kernels.matmul_ogs import matmul_ogs

    shapes = (tokens, 32), (tokens, 128), (32, 128, 256), (32, 256, 128)
    logits, x, up, down = (torch.randn(shape, device=device).bfloat16() for shape in shapes)

    def layer(data, gather, scatter):
        hidden = matmul_ogs(x, up, None, data, gather_indx=gather)
        return matmul_ogs(hidden, down, None, data, scatter_indx=scatter, gammas=data.gate_scal)

    ours, own = qr.routing(logits, 4), theirs.routing(logits, 4)
    torch.testing.assert_close(ours[0].gate_scal, own[0].gate_scal, rtol=2**-7, atol=0)
    own[0].gate_scal = ours[0].gate_scal  # equal but for the last place
    assert torch.equal(layer(*ours), layer(*own))
