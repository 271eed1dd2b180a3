"""The README's command, and bitsandbytes' checkpoints, on the real model."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from qkit_modules import QuantizedLinear, load
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.slow


def qkit(*arguments):
    command = [Path(sys.executable).with_name("qkit"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_main_job(tmp_path):
    report = qkit("quantize", MODEL, "--bits", "4", "-o", tmp_path)
    assert "-> 76.0 MB" in report
    assert float(re.search(r"KL divergence  +(\S+)", report)[1]) < 0.09
    assert "Paris" in qkit("generate", tmp_path, "What is the capital of France?")
    prose = Path(__file__).parent.parent / "LICENSE"
    result = json.loads(qkit("eval", tmp_path, "--text", prose, "--reference", MODEL, "--json"))
    assert result["kl"] < 0.09
    assert result["chat"]["kl"] < 0.07


def test_the_fine_tuning_example_lowers_held_out_loss(tmp_path):
    root, model = Path(__file__).parent.parent, tmp_path / "model"
    qkit("quantize", MODEL, "--bits", "3", "--calibration", root / "LICENSE", "-o", model)
    command = [sys.executable, root / "examples/finetune.py", model, root / "LICENSE", "-o", tmp_path / "adapter"]
    printed = subprocess.run([*command, "--steps=6"], capture_output=True, text=True, check=True).stdout
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "int8"],
)
def test_checkpoints_pass_to_and_from_bitsandbytes(settings, tmp_path):
    pytest.importorskip("bitsandbytes")
    options, tokenizer = {"dtype": torch.float32, "device_map": "cpu"}, AutoTokenizer.from_pretrained(MODEL)
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=BitsAndBytesConfig(**settings), **options)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="60MB")
    qkit("export", tmp_path / "theirs", "-o", tmp_path / "back")
    ours, back = load(tmp_path / "theirs"), AutoModelForCausalLM.from_pretrained(tmp_path / "back", **options)
    assert sum(isinstance(module, QuantizedLinear) for module in ours.modules()) == 210
    prompt = tokenizer("The capital of France is Paris, and the capital of Italy is", return_tensors="pt")
    for model in theirs, back:  # in eval mode, its 4-bit layers compute in bfloat16 on a CPU with AVX512-BF16
        model.train("load_in_4bit" in settings)
    with torch.no_grad():
        want, got, again = (model(**prompt).logits.log_softmax(-1) for model in (theirs, ours, back))
    assert torch.equal(again, want)
    # LLM.int8 rounds its inputs too, and the least difference in one of them moves some codes.
    assert (want.exp() * (want - got)).sum(-1).mean() < (0.02 if "load_in_8bit" in settings else 1e-5)
