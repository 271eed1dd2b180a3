"""SmolLM2's quality against its true bits per weight, in every format. On two cores this takes about three hours.

python quality.py CALIBRATION.txt TEST.txt FOLDER [--plot quality.svg] [--only NAME ...]

Checkpoints and scores are kept in FOLDER, and those that are already there are not made again.
"""

import argparse
import functools
import json
import subprocess
import sys
from pathlib import Path

import torch
from qkit_modules import QuantizedLinear, load
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = {  # by series and width
    **{f"best-{bits}": [f"--bits={bits}", "--effort=best"] for bits in (4, 3, 2)},
    **{f"fast-{bits}": [f"--bits={bits}", "--effort=fast"] for bits in (4, 3, 2.5, 2)},
    "sampled-4": ["--bits=4", "--effort=fast"],
    "nf4-4": ["--format=nf4"],
    "mxfp4-4": ["--format=mxfp4"],
}
LABELS = {
    "best": "trellis, best",
    "fast": "trellis, fast",
    "sampled": "trellis, fast, no text",
    "nf4": "NF4",
    "mxfp4": "MXFP4",
}
QUESTIONS = [
    "How do I make a good omelette?",
    "Write a Python function that reverses a linked list.",
    "Explain compound interest to a child.",
    "Write a short poem about rain.",
    "What should I pack for a week of hiking?",
    "A train goes 120 km in 1.5 hours. How fast is that? Show your steps.",
    "Draft a polite email that asks to move a meeting.",
    "I can't sleep before exams. Any advice?",
]


@functools.cache
def original():
    return load(MODEL)


def sample_chats(answers=4, length=128):
    """The original's own answers at temperature 1, as pairs of tokens and the first place that is scored."""
    tokenizer, found = AutoTokenizer.from_pretrained(MODEL), []
    torch.manual_seed(0)
    for question in QUESTIONS:
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        start, settings = (
            prompt["input_ids"].shape[1],
            {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0},
        )
        for row in original().generate(**prompt, **settings, max_new_tokens=length, num_return_sequences=answers):
            ends = (row[start:] == tokenizer.eos_token_id).nonzero()
            found.append((row[: start + int(ends[0]) + 1] if len(ends) else row, start))
    return found


@torch.no_grad()
def chat_divergence(model, chats):
    if not chats.exists():
        torch.save(sample_chats(), chats)
    terms = []
    for tokens, start in torch.load(chats):
        want, got = (m(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1) for m in (original(), model))
        terms.append((want.exp() * (want - got)).sum(-1))
    return torch.cat(terms).mean().item()


def qkit(*arguments):
    return subprocess.check_output([sys.executable, "-m", "qkit_modules", *map(str, arguments)])


def measure(name, options):
    folder, record = options.folder / name, options.folder / f"{name}.json"
    if not folder.exists():
        text = ["--calibration", options.calibration] if name.startswith(("best", "fast")) else []
        qkit("quantize", MODEL, "-o", folder, *RUNS[name], *text)
    if not record.exists():
        scores = json.loads(qkit("eval", folder, "--text", options.test, "--reference", MODEL, "--json"))
        model = load(folder)
        layers = [layer.format for layer in model.modules() if isinstance(layer, QuantizedLinear)]
        bits = 8 * sum(form.nbytes for form in layers) / sum(form.shape[0] * form.shape[1] for form in layers)
        chat = chat_divergence(model, options.folder / "chats.pt")
        record.write_text(json.dumps(scores | {"bits": bits, "chat_kl": chat}))
    return json.loads(record.read_text())


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "qkit"}
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for series, label in LABELS.items():
        if points := sorted((r["bits"], r["perplexity"]) for name, r in results.items() if name.startswith(series)):
            axes.plot(*zip(*points, strict=True), "o-" if len(points) > 1 else "s", label=label, markersize=4)
    axes.axhline(next(iter(results.values()))["reference_perplexity"], color="grey", linestyle=":", label="float32")
    axes.set(xlabel="Bits per weight, with scales and tables", ylabel="Perplexity", title=MODEL.partition("/")[2])
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("calibration", "test", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    options, results = parser.parse_args(), {}
    print("| Format | True bits | Perplexity | KL | KL on chat |\n|" + " --- |" * 5)
    for name in options.only:
        r = results[name] = measure(name, options)
        label = LABELS[name.partition("-")[0]]
        print(f"| {label} | {r['bits']:.2f} | {r['perplexity']:.2f} | {r['kl']:.3f} | {r['chat_kl']:.3f} |", flush=True)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
