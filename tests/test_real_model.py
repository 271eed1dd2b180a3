"""The README's command, on the real model."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.slow


def qkit(*arguments):
    command = [Path(sys.executable).with_name("qkit"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_main_job(tmp_path):
    report = qkit("quantize", MODEL, "--bits", "4", "-o", tmp_path)
    assert "4.13 in the 210 quantized layers" in report
    assert float(re.search(r"KL divergence +(\S+)", report)[1]) < 0.09
    assert "Paris" in qkit("generate", tmp_path, "What is the capital of France?")
    prose = Path(__file__).parent.parent / "LICENSE"
    result = json.loads(qkit("eval", tmp_path, "--text", prose, "--reference", MODEL, "--json"))
    assert result["kl"] < 0.09
