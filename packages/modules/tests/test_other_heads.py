"""Classifiers, embedders and encoder-decoders."""

import pytest
import torch
from qkit_modules import QkitConfig, load, quantize_model
from qkit_modules.hf.swap import packed_parts
from tiny import rel, save_tiny, with_decoded_weights
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

TOKENS = torch.arange(3, 27).view(2, 12)


@pytest.mark.parametrize("head", [AutoModel, AutoModelForSequenceClassification])
@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_other_heads(kind, head, tmp_path):
    source = save_tiny(kind, tmp_path / "dense", torch.float32, pad_token_id=0)
    causal = quantize_model(load(source), QkitConfig("nf4", include="*"))
    causal.save_pretrained(tmp_path / "packed")
    want = causal.model(TOKENS).last_hidden_state
    for model in (
        head.from_pretrained(source, quantization_config=QkitConfig("nf4")),
        head.from_pretrained(tmp_path / "packed"),
    ):
        assert torch.equal(model.base_model(TOKENS).last_hidden_state, want)
        model.save_pretrained(tmp_path / "again")
        assert torch.equal(head.from_pretrained(tmp_path / "again")(TOKENS)[0], model(TOKENS)[0])
        assert torch.equal(load(tmp_path / "again")(TOKENS)[0], model(TOKENS)[0])
    with pytest.raises(ValueError, match="must be a causal language model to be calibrated"):
        head.from_pretrained(source, quantization_config=QkitConfig())


def test_an_encoder_decoder(tmp_path):
    config = AutoConfig.for_model("t5", vocab_size=128, d_model=64, d_ff=128, d_kv=16, num_layers=1, num_heads=4)
    (dense := AutoModelForSeq2SeqLM.from_config(config).eval()).save_pretrained(tmp_path / "dense")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "dense", quantization_config=QkitConfig("nf4"))
    assert {name.split(".")[0] for name in packed_parts(model)} == {"encoder", "decoder"}
    model.save_pretrained(tmp_path / "packed")
    want = with_decoded_weights(dense, model)(TOKENS, decoder_input_ids=TOKENS).logits
    for each in model, AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "packed"), load(tmp_path / "packed"):
        assert rel(each(TOKENS, decoder_input_ids=TOKENS).logits, want) < 1e-4
