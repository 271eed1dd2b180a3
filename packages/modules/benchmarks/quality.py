"""Divergence against size, for our jobs and for llama.cpp's quantizer. It takes hours on a CPU.

python -m qkit_modules.benchmarks.quality smol TEST.txt CALIBRATION.txt FOLDER -o quality-smol.json

One `qkit eval` scores all the models, so they meet the same text and the same chats. They are kept in FOLDER, and one
that is already there is not made again. `_gguf.py` says what llama.cpp's side needs.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from qkit_modules.bench import machine

from . import _gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EFFORTS = "fast", "best"
FORMATS = "--bits 4", "--bits 4 --code lattice", "--format nf4", "--format mxfp4"
# A model, llama.cpp's types with the megabytes of their files, and more jobs. Those are at `fast` unless they say so.
STUDIES = {
    "smol": (SMOL, {"Q4_K_M": 105.5, "IQ4_XS": 90.9, "IQ3_XXS": 87.0}, ["--bits 4"]),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", {"IQ4_XS": 728.2, "IQ3_XXS": 529.8, "IQ2_M": 462.1}, []),
    "effort": (SMOL, {}, [f"--bits {bits} --effort {how} --calibration TEXT" for bits in (4, 3, 2) for how in EFFORTS]),
    "formats": (SMOL, {}, [f"{format} --embedding-bits 16 --head-bits 16" for format in FORMATS]),
}


def qkit(*arguments):
    return subprocess.check_output([sys.executable, "-m", "qkit_modules", *map(str, arguments)], text=True)


def made(name, options):
    """The folder of that job or that type of llama.cpp's."""
    model, rivals, _ = STUDIES[options.study]
    folder = options.folder / options.study / re.sub(r"\W+", "-", name).strip("-")
    if not (folder / "model.safetensors").exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        if name in rivals:
            _gguf.quantize(model, name, options.calibration, folder)
        else:
            words = (options.calibration if word == "TEXT" else word for word in name.split())
            qkit("quantize", model, "-o", folder, "--effort=fast", *words)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    for name in ("test", "calibration", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--output", "-o", type=Path, help="without it, the models are made but not scored")
    parser.add_argument(
        "--only", action="append", help="one job or type, such as '--bits 4' or IQ4_XS; may be repeated"
    )
    options = parser.parse_args()
    reference, rivals, more = STUDIES[options.study]
    names = options.only or [*(f"--size {size}MB" for size in rivals.values()), *rivals, *more]
    folders = {name: made(name, options) for name in names}
    if options.output:
        scores = json.loads(qkit("eval", *folders.values(), "--text", options.test, "--reference", reference, "--json"))
        results = {}
        for name, folder in folders.items():
            stored = folder.with_suffix(".gguf") if name in rivals else folder / "model.safetensors"
            results[name] = (scores[str(folder)] if len(folders) > 1 else scores) | {"bytes": stored.stat().st_size}
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        report = {"model": reference, "device": machine.describe(device), "versions": machine.versions()}
        options.output.write_text(json.dumps(report | {"results": results}) + "\n", "utf-8")


if __name__ == "__main__":
    main()
