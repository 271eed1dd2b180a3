"""bitsandbytes, as a black box. `nox -s bitsandbytes` installs it."""

import copy

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, assert_near, parameters, randn, train

pytestmark = pytest.mark.peer


@pytest.fixture(params=["to", "from"])
def writer_and_reader(request):
    import bitsandbytes

    return (qb, bitsandbytes) if request.param == "to" else (bitsandbytes, qb)


@pytest.mark.parametrize("nested", [False, True])
def test_4bit_weights_change_hands(writer_and_reader, nested):
    writer, reader = writer_and_reader
    packed, state = writer.functional.quantize_nf4(randn(96, 256, dtype=torch.bfloat16), compress_statistics=nested)
    read, x = (
        reader.functional.QuantState.from_dict(state.as_dict(packed=True), DEVICE),
        randn(3, 256, dtype=torch.bfloat16),
    )
    want = writer.functional.dequantize_4bit(packed, state)
    assert torch.equal(reader.functional.dequantize_4bit(packed, read), want)
    assert torch.equal(qb.dequantize_4bit(packed, state), want)
    assert_near(reader.matmul_4bit(x, packed.t(), read), x.double() @ want.double().T)


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdEMAMix8bit", "LAMB", "RMSprop"])
def test_optimizers_change_hands(writer_and_reader, name):
    writer, reader = writer_and_reader
    ps = parameters((64, 80), (7,))
    first = train(getattr(writer.optim, name)(ps, lr=0.01, weight_decay=0), 3)
    (qs, start), saved = (copy.deepcopy(ps) for _ in range(2)), copy.deepcopy(first.state_dict())
    second = getattr(reader.optim, name)(qs)
    second.load_state_dict(saved)
    if name == "LAMB" and DEVICE == "cuda":
        pytest.skip("on a GPU, bitsandbytes clips by another norm")
    train(first, 1, 3), train(second, 1, 3)
    for p, q, before in zip(ps, qs, start, strict=True):
        assert_near(q - before, p - before, 1e-3)


def test_the_tables_are_theirs():
    from bitsandbytes import functional

    for arguments in (True, 8, 8), (True, 7, 8), (False, 7, 8):
        assert torch.equal(qb.create_dynamic_map(*arguments), functional.create_dynamic_map(*arguments))
    for kind in "nf4", "fp4":
        assert torch.equal(qb.get_4bit_type(kind, "cpu", 128), functional.get_4bit_type(kind, "cpu", blocksize=128))
