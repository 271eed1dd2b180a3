"""The rest of `bitsandbytes.nn`."""

import pytest
import qkit_blockwise
import qkit_modules
import torch
from qkit_modules import Linear4bit, Linear8bitLt, QkitConfig, StableEmbedding, quantize_model
from tiny import rel, tiny_model
from torch import nn


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_the_named_layers_are_linear4bit_and_that_is_a_linear(kind):
    layer, same = getattr(qkit_modules, f"Linear{kind.upper()}")(64, 8), Linear4bit(64, 8, quant_type=kind)
    same.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x := torch.randn(3, 64)), same(x))
    assert isinstance(layer, nn.Linear)
    assert layer.is_plain
    layer.reset_parameters()
    assert 1 < rel(layer.dequantize(), same.dequantize()) < 2
    assert Linear8bitLt(8, 8, index=3).index == 3


def test_nothing_takes_linear4bit_for_dense():
    peft = pytest.importorskip("peft", "0.22")
    model = quantize_model(tiny_model("llama"), QkitConfig("nf4"))
    tokens, layer = torch.arange(8)[None], model.model.layers[0].mlp.up_proj
    before = model(tokens).logits
    model.model.layers[0].apply(lambda module: type(module) is Linear4bit and model._initialize_weights(module))
    with pytest.raises(ValueError, match="takes only a LoraConfig"):
        peft.get_peft_model(model, peft.LoHaConfig(target_modules=["up_proj"]))
    merged = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).merge_and_unload()
    assert torch.equal(merged.model.layers[0].mlp.up_proj.weight, layer.dequantize())
    assert rel(merged(tokens).logits, before) < 1e-5


@pytest.mark.parametrize("width", [128, 37])
@pytest.mark.parametrize("kind", ["NF4", "FP4", "8bit"])
def test_an_embedding_gives_the_rows_of_its_rounded_table(kind, width, device):
    dense, make = nn.Embedding(11, width), getattr(qkit_modules, f"Embedding{kind}")
    (table := make(11, width)).load_state_dict(dense.state_dict())
    if kind == "8bit":
        want = qkit_blockwise.int8_vectorwise_dequant(*qkit_blockwise.int8_vectorwise_quant(dense.weight.half())[:2])
    else:
        want = qkit_blockwise.dequantize_4bit(*qkit_blockwise.quantize_4bit(dense.weight.data, quant_type=kind.lower()))
    (again := make(11, width, dtype=torch.bfloat16)).load_state_dict(table.state_dict())
    for ids in torch.tensor([[10, 0, 3], [1, 1, 7]]).T, torch.tensor(5), torch.zeros(0, 2, dtype=torch.int32):
        torch.testing.assert_close(table.to(device)(ids.to(device)).cpu(), want[ids], rtol=1e-6, atol=0)
        assert torch.equal(again(ids), table.cpu()(ids).bfloat16())
    assert table.half()(ids).dtype == torch.float16
    for outside in -1, 11:
        with pytest.raises(IndexError):
            again(torch.tensor([outside]))


def test_a_stable_embedding_is_normed_and_gets_32_bit_states():
    table, other = StableEmbedding(200, 64, padding_idx=1), nn.Parameter(torch.randn(200, 64))
    assert 0.14 < table.weight.abs().max() <= (6 / 264) ** 0.5
    assert not table.weight[1].any()
    ids = torch.tensor([0, 5])
    torch.testing.assert_close(table(ids), nn.functional.layer_norm(table.weight[ids], [64]))
    optimizer = qkit_blockwise.optim.Adam8bit([table.weight, other])
    (table(ids) * other[ids]).sum().backward()
    optimizer.step()
    assert [optimizer.state[p]["state1"].dtype for p in (table.weight, other)] == [torch.float32, torch.uint8]
