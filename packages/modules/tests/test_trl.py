"""TRL's trainer on a packed head. `nox -s trl` installs TRL."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.peer

SCRIPT = """
import sys
{}
import datasets, peft, torch

model = qkit_modules.load(sys.argv[1])
tokens = torch.randint(256, (2, 30), generator=torch.Generator().manual_seed(0))
before = model(tokens, labels=tokens).loss.item()
settings = SFTConfig(
    sys.argv[2], max_steps=3, learning_rate=0.01, per_device_train_batch_size=2, logging_steps=1,
    use_cpu=True, bf16=False,
)
data = datasets.Dataset.from_dict(dict(input_ids=tokens.tolist()))
trainer = SFTTrainer(model, settings, train_dataset=data, peft_config=peft.LoraConfig(target_modules="all-linear"))
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
assert abs(losses[0] - before) < 0.01 and losses[2] < before - 0.05, (before, losses)
trainer.save_model()
again = peft.PeftModel.from_pretrained(qkit_modules.load(sys.argv[1]), sys.argv[2])
assert again(tokens, labels=tokens).loss < losses[2]
"""


@pytest.mark.parametrize("order", [1, -1], ids=["qkit-first", "trl-first"])
def test_sft_trainer_lowers_the_loss(qkit, llama, tmp_path, order):
    qkit("quantize", llama, "-o", tmp_path / "model", "--format", "nf4")
    script = SCRIPT.format("\n".join(["import qkit_modules", "from trl import SFTConfig, SFTTrainer"][::order]))
    command = [sys.executable, "-c", script, tmp_path / "model", tmp_path / "adapter"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
