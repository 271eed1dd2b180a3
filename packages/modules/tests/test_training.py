"""transformers' Trainer on a quantized model, and the adapters that it leaves."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from qkit_blockwise.optim import AdamW8bit
from qkit_modules import QkitConfig, load, quantize_model
from safetensors.torch import load_file
from tiny import rel, tiny_model
from transformers import Trainer, TrainingArguments, set_seed

peft = pytest.importorskip("peft")

DATA, TOKENS = Path(__file__).parent / "data", torch.arange(3, 27).view(2, 12)
WINDOWS = [{"input_ids": w, "labels": w} for w in (torch.arange(16) * 5 + torch.arange(8)[:, None]) % 200]
FRESH = """
import sys, torch, qkit_modules, peft
tokens, wanted = torch.load(sys.argv[1])
for adapter, want in wanted.items():
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(model(tokens).logits, want, rtol=0, atol=1e-4)
    torch.testing.assert_close(model.merge_and_unload()(tokens).logits, want, rtol=0, atol=1e-4)
"""


def saved(folder, kind, config):
    quantize_model(tiny_model(kind), config, calibration=torch.randint(256, (4, 64))).save_pretrained(folder)
    return folder


def train(base, output, device, resume=None, checkpointing=True, steps=6):
    set_seed(0)
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load(base, device), config)
    fields = TrainingArguments.__dataclass_fields__
    flag = "activation_checkpointing" if "activation_checkpointing" in fields else "gradient_checkpointing"
    settings = {"per_device_train_batch_size": 4, "logging_steps": 1, "disable_tqdm": True, flag: checkpointing}
    arguments = TrainingArguments(output, max_steps=steps, save_steps=3, use_cpu=device == "cpu", **settings)
    optimizer = AdamW8bit, {"lr": 1e-2, "min_8bit_size": 256}
    trainer = Trainer(model, arguments, train_dataset=WINDOWS, optimizer_cls_and_kwargs=optimizer)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize(("kind", "form"), [("llama", "trellis"), ("mixtral", "nf4")])
def test_trainer_learns_with_checkpointing_and_resumes(kind, form, device, tmp_path):
    base = saved(tmp_path / "base", kind, QkitConfig(form))
    whole = train(base, tmp_path / "whole", device)
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.1
    assert any(getattr(t, "dtype", None) == torch.uint8 for s in whole.optimizer.state.values() for t in s.values())

    train(base, tmp_path / "resumed", device, resume=str(tmp_path / "whole/checkpoint-3"))
    train(base, tmp_path / "plain", device, checkpointing=False)
    want, *others = (
        torch.cat([t.flatten() for t in load_file(tmp_path / run / "checkpoint-6/adapter_model.safetensors").values()])
        for run in ("whole", "resumed", "plain")
    )
    assert not (tmp_path / "resumed/checkpoint-3").exists()
    for other in others:  # a GPU's sums have no fixed order
        assert torch.equal(other, want) if device == "cpu" else rel(other, want) < 0.01


def test_adapters_of_every_format_open_and_merge_in_a_fresh_process(tmp_path):
    rules = {"q_proj": "nf4", "k_proj": "fp4", "v_proj": "mxfp4"}
    config, wanted = QkitConfig(layers=[{"match": name, "format": form} for name, form in rules.items()]), {}
    for kind in ("llama", "mixtral"):
        model = train(saved(tmp_path / kind, kind, config), tmp_path / "run", "cpu", steps=2).model.eval()
        model.save_pretrained(adapter := str(tmp_path / f"{kind}-adapter"))
        with torch.no_grad():
            wanted[adapter] = model(TOKENS).logits
            with model.disable_adapter():
                assert rel(model(TOKENS).logits, wanted[adapter]) > 0.01
    torch.save((TOKENS, wanted), tmp_path / "wanted")
    subprocess.run([sys.executable, "-c", FRESH, tmp_path / "wanted"], check=True)


def test_a_stored_adapter_gives_what_it_gave(device):
    model = peft.PeftModel.from_pretrained(load(DATA / "checkpoint-v2", device, torch.float32), DATA / "adapter-v1")
    want = load_file(DATA / "adapter-v1-logits.safetensors", device)
    assert rel(model(want["tokens"]).logits, want["logits"]) < 1e-4
    with model.disable_adapter():
        assert rel(model(want["tokens"]).logits, want["logits"]) > 0.05
