"""Perplexity, time and memory of the main job: python quality.py CALIBRATION.txt TEST.txt [options of qkit quantize]"""

import json
import os
import subprocess
import sys
import tempfile
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QKIT = os.path.join(os.path.dirname(sys.executable), "qkit")
calibration, test, *options = sys.argv[1:]

print("| bits | calibration | perplexity | KL | seconds | peak GB |\n|" + " --- |" * 6)
for bits, text in ((4, None), (4, calibration), (3, calibration), (2, calibration)):
    with tempfile.TemporaryDirectory() as folder:
        command = [QKIT, "quantize", MODEL, "-o", folder, f"--bits={bits}", *options]
        start = time.monotonic()
        job = subprocess.Popen(command + ([f"--calibration={text}"] if text else []), stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(job.pid, 0)
        seconds = time.monotonic() - start
        assert status == 0
        result = json.loads(
            subprocess.check_output([QKIT, "eval", folder, "--text", test, "--reference", MODEL, "--json"])
        )
    cells = bits, "text" if text else "sampled", f"{result['perplexity']:.2f}", f"{result['kl']:.3f}", round(seconds)
    print("| " + " | ".join(map(str, cells)) + f" | {usage.ru_maxrss * 1024 / 1e9:.2f} |", flush=True)
print(f"The original has perplexity {result['reference_perplexity']:.2f}.")
