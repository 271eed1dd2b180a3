"""Fine-tunes a quantized model on a text file with LoRA, and prints its loss on held-out text before and after.

qkit quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-3bit --bits 3
python examples/finetune.py smol-3bit book.txt -o adapter
"""

import argparse
from pathlib import Path

import qkit_modules
import torch
from peft import LoraConfig, get_peft_model
from qkit_blockwise.optim import AdamW8bit
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder from `qkit quantize`")
parser.add_argument("text", type=Path, help="a text file in UTF-8")
parser.add_argument("-o", "--output", type=Path, default="adapter", help="a new folder for the adapter")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--length", type=int, default=128, help="tokens in a window")
parser.add_argument("--lr", type=float, default=1e-3)
options = parser.parse_args()
if options.steps < 1 or options.length < 2:
    parser.error(f"--steps must be at least 1 and --length at least 2, got {options.steps} and {options.length}")
if options.output.exists():
    parser.error(f"--output must not exist, got {options.output}")
try:
    text, model = options.text.read_text("utf-8-sig"), qkit_modules.load(options.model)
except (OSError, ValueError) as error:
    parser.error(str(error))

tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
if len(tokens) < 10 * options.length:
    parser.error(f"text must have 10 windows of {options.length} tokens, got {len(tokens)} tokens")
windows = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, options.length, options.length)]
held_out = min(len(windows) // 10, 16)  # from the end, and never trained on

set_seed(0)
model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = TrainingArguments(
    options.output,
    use_cpu=True,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    logging_steps=10,
    save_strategy="no",
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=windows[:-held_out],
    eval_dataset=windows[-held_out:],
    optimizer_cls_and_kwargs=(AdamW8bit, {"lr": options.lr}),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
model.save_pretrained(options.output)
print(f"Held-out loss: {before:.3f} before, {after:.3f} after. The adapter is in {options.output}.")
