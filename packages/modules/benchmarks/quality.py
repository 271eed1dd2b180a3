"""A model's divergence against the size of its files, beside llama.cpp's. For SmolLM2 it takes an hour of one core.

python quality.py TEST.txt FOLDER [--model granite] [--plot quality.svg] [--only NAME ...]

Every job is at `--effort fast`, with no text given. Checkpoints and scores are kept in FOLDER, and those that are
already there are not made again.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

MODELS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
# Stated baselines, not measured here: MB, and KL on chat and on the test text. They had other chat prompts.
LLAMA_CPP = {
    "smol": {"Q4_K_M": (105.5, 0.0352, 0.0334), "IQ4_XS": (90.9, 0.0887, 0.0677), "IQ3_XXS": (87.0, 0.1946, 0.1529)},
    "granite": {"IQ4_XS": (728.2, 0.100, 0.062), "IQ3_XXS": (529.8, 0.470, 0.363), "IQ2_M": (462.1, 0.556, 0.383)},
}


def qkit(*arguments):
    return subprocess.check_output([sys.executable, "-m", "qkit_modules", *map(str, arguments)], text=True)


def measure(option, options):
    """MB, KL on chat and on the test text, and the job's seconds."""
    folder, model = options.folder / f"{options.model}-{option}", MODELS[options.model]
    if not (record := folder.with_name(f"{folder.name}.json")).exists():
        start = time.perf_counter()
        report = qkit("quantize", model, "-o", folder, f"--{option}", "--effort=fast", "--overwrite")
        found = {"seconds": time.perf_counter() - start, "report": report}
        found["bytes"] = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        scores = qkit("eval", folder, "--text", options.test, "--reference", model, "--json")
        record.write_text(json.dumps(found | json.loads(scores)))
    found = json.loads(record.read_text())
    return found["bytes"] / 1e6, found["chat"]["kl"], found["kl"], found["seconds"]


def plot(results, options):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "qkit", "font.size": 9}
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained", sharey=True)
    for column, (axes, title) in enumerate(zip(panels, ("Its own chat answers", "WikiText"), strict=True), 1):
        for kind, label, style in ("size", "qkit --size", "o-"), ("bits", "qkit --bits", "s:"):
            if points := sorted((row[0], row[column]) for option, row in results.items() if option.startswith(kind)):
                axes.plot(*zip(*points, strict=True), style, label=label)
        theirs = {name: (row[0], row[column]) for name, row in LLAMA_CPP[options.model].items()}
        axes.plot(*zip(*theirs.values(), strict=True), "^--", color="grey", label="llama.cpp (stated)")
        for name, point in theirs.items():
            axes.annotate(name, point, (5, 3), textcoords="offset points", color="grey")
        axes.set(title=title, xlabel="Size of the weights (MB)", yscale="log")
        axes.yaxis.set(major_locator=plt.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        axes.margins(0.25)
        axes.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("KL divergence (nats per token)")
    panels[0].legend(loc="lower left")
    figure.suptitle(f"{MODELS[options.model].partition('/')[2]}: lower is better")
    figure.savefig(options.plot, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("test", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", choices=MODELS, default="smol")
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    parser.add_argument("--only", nargs="+", help="options of the command, such as bits=4 or size=80MB")
    options, results = parser.parse_args(), {}
    print("| Option | MB | KL on chat | KL on text | Seconds |\n|" + " --- |" * 5)
    for option in options.only or ["bits=4", *(f"size={row[0]}MB" for row in LLAMA_CPP[options.model].values())]:
        size, chat, text, seconds = results[option] = measure(option, options)
        print(f"| `--{option.replace('=', ' ')}` | {size:.1f} | {chat:.4f} | {text:.4f} | {seconds:.0f} |", flush=True)
    if options.plot:
        plot(results, options)


if __name__ == "__main__":
    main()
