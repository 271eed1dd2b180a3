"""TRL's trainer on a packed head and packed experts. `nox -s trl` installs TRL."""

import subprocess
import sys

import pytest
from tiny import save_tiny

pytestmark = pytest.mark.peer

SCRIPT = """
import sys
{}
import datasets, peft, torch

model = qkit_modules.load(sys.argv[1])
TARGETS = [f"{{name}}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
tokens = torch.randint(256, (2, 30), generator=torch.Generator().manual_seed(0))
before = model(tokens, labels=tokens).loss.item()
settings = SFTConfig(
    sys.argv[2], max_steps=3, learning_rate=0.01, per_device_train_batch_size=2, logging_steps=1,
    use_cpu=True, bf16=False,
)
data = datasets.Dataset.from_dict(dict(input_ids=tokens.tolist()))
trainer = SFTTrainer(model, settings, train_dataset=data, peft_config=peft.LoraConfig(target_modules=TARGETS))
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
assert abs(losses[0] - before) < 0.01 and losses[2] < before - 0.05, (before, losses)
trainer.save_model()
decoder = qkit_modules.Decoder(trainer.model)
text = decoder.generate(tokens, max_new_tokens=4)
assert decoder._kept
again = peft.PeftModel.from_pretrained(qkit_modules.load(sys.argv[1]), sys.argv[2])
assert again(tokens, labels=tokens).loss < losses[2]
assert torch.equal(again.generate(input_ids=tokens, max_new_tokens=4), text)
"""


@pytest.mark.parametrize(("kind", "order"), [("llama", 1), ("qwen3_moe", -1)], ids=["qkit-first", "trl-first"])
def test_sft_trainer_lowers_the_loss(qkit, tmp_path, kind, order):
    qkit("quantize", save_tiny(kind, tmp_path / "source"), "-o", tmp_path / "model", "--format", "nf4")
    script = SCRIPT.format("\n".join(["import qkit_modules", "from trl import SFTConfig, SFTTrainer"][::order]))
    command = [sys.executable, "-c", script, tmp_path / "model", tmp_path / "adapter"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for model in "model", "source":
        qkit(
            "quantize",
            tmp_path / model,
            "-o",
            tmp_path / f"tuned-{model}",
            "--adapter",
            tmp_path / "adapter",
            "--format",
            "nf4",
        )
