"""The default job from end to end. On a GPU, QKIT_CARD runs it under another card's description."""

import re

import pytest
import torch
from qkit_modules import Decoder, load
from tiny import rel, save_tiny, with_decoded_weights

peft = pytest.importorskip("peft")


def test_quantize_generate_from_a_long_prompt_and_take_a_lora_step(qkit, device, tmp_path):
    # A GPU gets layers that are large enough for the plans of real models.
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "initializer_range": 0.02}
    sizes = (sizes if device == "cuda" else {}) | {"max_position_embeddings": 1024}
    source, tolerance = save_tiny("llama", tmp_path / "source", **sizes), 2e-2 if device == "cuda" else 1e-4
    report = qkit("quantize", source, "-o", tmp_path / "out", "--calibration-tokens", 2048).out
    assert 0 < float(re.search(r"KL divergence  +(\S+)", report)[1]) < 0.02

    model, prompt, seen = load(tmp_path / "out", device), torch.randint(256, (1, 512), device=device), []
    twin = with_decoded_weights(load(source, device, torch.float32), model)
    twin.load_state_dict({name: t for name, t in model.state_dict().items() if "norm" in name}, strict=False)
    spy = [lambda _, logits: seen.append(logits.clone()) or logits]
    # In C++, a long prompt rounds the weights of 14 products to 8 bits, by 0.74% each.
    for exact, error in [(True, tolerance), *[(False, 0.028)] * (device == "cpu")]:
        (decoder := Decoder(model, exact=exact)).warm_up()
        tokens = decoder.generate(prompt, max_new_tokens=8, eos_token_id=None, logits_processor=spy)
        assert decoder._kept
        assert rel(torch.stack(seen[-8:], 1), twin(tokens[:, :-1]).logits[:, -8:]) < error

    gradients = []
    for each in twin, model:
        torch.manual_seed(0)
        each = peft.get_peft_model(each, peft.LoraConfig(r=8, target_modules="all-linear"))
        (before := each(prompt, labels=prompt).loss).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert rel(gradients[1], gradients[0]) < 2 * tolerance
    torch.optim.AdamW(each.parameters(), 1e-3).step()
    assert each(prompt, labels=prompt).loss < before
