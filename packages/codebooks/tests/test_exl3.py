"""EXL3's codebooks and layout, against its description. `described` uses nothing of the package."""

import os

import pytest
import torch
from qkit_codebooks import (
    Codebook,
    decode_matrix,
    exl3_spec,
    from_exl3,
    grouped_trellis_linear,
    reference,
    to_exl3,
    trellis_linear,
)

DEVICE = os.environ.get("QKIT_TEST_DEVICE", "cpu")
VALUES = {  # the bits of the float16 for the states 0, 1, 2, 0x1234 and 0xFFFF
    "3inst": [0x3A25, 0xBB5B, 0x3B74, 0xC066, 0xB110],
    "mcg": [0x3F60, 0x304E, 0xBA13, 0x3E0F, 0x3ACD],
    "mul1": [0xC2E8, 0x3921, 0xB72D, 0xB89E, 0xB936],
}
CODES = [("mul1", bits) for bits in (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 8)] + [("3inst", 2), ("3inst", 7), ("mcg", 3)]


def states_of(trellis):
    """[inputs / 16, outputs / 16, 256]."""
    words = trellis.contiguous().view(torch.int32).long()
    ring = (words[..., None] >> torch.arange(31, -1, -1) & 1).flatten(-2)
    ends = torch.arange(1, 257) * ring.shape[-1] // 256
    return (ring[..., (ends[:, None] - 16 + torch.arange(16)) % ring.shape[-1]] << torch.arange(15, -1, -1)).sum(-1)


def described(trellis, codebook):
    """Q [inputs, outputs]."""
    p, values = torch.arange(256), Codebook(16, 2, 1, codebook, 0).values()[states_of(trellis), 0].float()
    tiles = values.new_empty(*trellis.shape[:2], 16, 16)
    tiles[..., (p & 2) << 2 | (p & 24) >> 2 | p & 1, (p & 4) << 1 | p >> 5] = values
    return tiles.transpose(1, 2).reshape(16 * len(trellis), -1)


def random_words(*shape):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)


def test_the_published_states_and_values():
    words = (40503 * torch.arange(32) + 12345).to(torch.int16)
    assert states_of(words)[[0, 1, 2, 7, 8, 255]].tolist() == [0xEAAF, 0xAABC, 0xAAF3, 0xCE70, 0x39C0, 0xBAAB]
    for name, want in VALUES.items():
        values = Codebook(16, 2, 1, name, 0).values()[[0, 1, 2, 0x1234, 0xFFFF], 0]
        assert (values.view(torch.int16).int() & 0xFFFF).tolist() == want


@pytest.mark.parametrize(("codebook", "bits"), CODES)
def test_every_weight_is_exact(backend, codebook, bits):
    stored, spec = random_words(16, 8, int(16 * bits)), exl3_spec(codebook, bits, 128, 256)
    trellis, want = from_exl3(stored, spec), described(stored, codebook).T
    assert torch.equal(to_exl3(trellis, spec), stored)
    assert torch.equal(reference.unpack_matrix(trellis, spec), states_of(stored).transpose(0, 1))
    for dtype in torch.float32, torch.float16:
        assert torch.equal(decode_matrix(trellis.to(DEVICE), None, spec, dtype).cpu().float(), want)


@pytest.mark.parametrize(("codebook", "bits"), CODES if DEVICE == "cuda" else [("mul1", 2.5), ("mul1", 4), ("mcg", 3)])
def test_a_padded_layer_and_a_stack(backend, codebook, bits):
    inputs = 1100 if DEVICE == "cuda" else 100
    spec, signs = exl3_spec(codebook, bits, 120, inputs), torch.arange(128)
    padded = spec.padded_shape[1]
    stored, su, sv = random_words(2, padded // 16, 8, int(16 * bits)), torch.randn(2, inputs), torch.randn(2, 120)
    hadamard = (-1.0) ** sum((signs[:, None] & signs) >> bit & 1 for bit in range(7)) / 128**0.5
    turned = [torch.block_diag(*[hadamard] * (padded // 128)) @ described(each, codebook) @ hadamard for each in stored]
    weights = su[:, :, None] * torch.stack(turned)[:, :inputs, :120] * sv[:, None]
    trellis = torch.stack([from_exl3(each, spec) for each in stored]).to(DEVICE)
    dtype, tolerance = (torch.float16, 1e-3) if DEVICE == "cuda" else (torch.float32, 4e-4)  # mul1 may go unrounded
    su, sv = su.to(DEVICE), sv.to(DEVICE)
    for rows in (1, 3, 20, 300) if DEVICE == "cuda" else (1, 3, 17):
        x = torch.randn(rows, inputs).to(dtype)
        x[:, ::128] += 20  # which the transform spreads evenly, so that an error in the values' mean shows
        got = trellis_linear(x.to(DEVICE), trellis[0], None, su[0], sv[0], None, spec).cpu()
        want = x.float() @ weights[0]
        assert (got - want).norm() < tolerance * want.norm()
        counts = torch.tensor([rows // 2, rows - rows // 2], dtype=torch.int32, device=DEVICE)
        got = grouped_trellis_linear(x.to(DEVICE), trellis, None, su, sv, None, counts, spec).cpu()
        want[rows // 2 :] = x[rows // 2 :].float() @ weights[1]
        assert (got - want).norm() < tolerance * want.norm()


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_search_is_as_good_as_the_reference(bits):
    book, x = Codebook(16, bits, 1, "mul1", 0), torch.randn(1100 if DEVICE == "cuda" else 1, 256, device=DEVICE)
    found, states = book.quantize(x)
    assert torch.equal(book.unpack(book.pack(states), 256), states)
    values = book.values(DEVICE)
    best = values[reference.viterbi(x[-2:], values, bits, states[-2:, 0] >> bits)][..., 0]
    torch.testing.assert_close(*((each - x[-2:]).square().sum(1) for each in (found[-2:], best)), rtol=1e-3, atol=0)


def test_what_exl3_does_not_have_is_refused():
    for codebook, bits in ("mcg", 2.5), ("mul1", 4.5), ("mul1", 9), ("mul2", 2):
        with pytest.raises(ValueError, match="codebook"):
            exl3_spec(codebook, bits, 128, 128)
    with pytest.raises(ValueError, match=r"trellis must be int16 \[8, 16, 32\], got torch.int16 \[16, 8, 32\]"):
        from_exl3(random_words(16, 8, 32), exl3_spec("mul1", 2, 256, 128))
    with pytest.raises((TypeError, ValueError), match="K must be"):
        Codebook(16, 2.5, 1, "mul1", 0)
