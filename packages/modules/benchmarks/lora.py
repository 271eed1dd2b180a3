"""An NF4 LoRA step beside that of bitsandbytes 0.50.2, which must be installed.

python lora.py [cpu|cuda] [--threads N] [--warm]

A step is forward, backward and optimizer, with rank 16 on every linear layer. The weights are random: SmolLM2-135M's
shape in float32 on a CPU, and four blocks of Llama-2-7B's in bfloat16 on a GPU. Memory counts the tensors of the
model and optimizer, and the most that a step adds. Exits with 1 if the results differ, or ours is slower or larger.
"""

import argparse
import copy
import statistics
import sys
import time

import bitsandbytes as bnb
import peft
import torch
from qkit_blockwise.optim import AdamW8bit
from qkit_modules import QkitConfig, quantize_model
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig

SHAPES = {
    "cpu": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "cuda": {"num_hidden_layers": 4, "vocab_size": 4096},  # an eighth of the blocks, and about that of the head
}
BATCHES = {"cpu": [(1, 32), (1, 256)], "cuda": [(1, 256), (4, 1024)]}
# Autocast; and checkpointing with each library's own AdamW8bit, in place of torch's AdamW for both.
RECIPES = {"cpu": [(False, False), (False, True)], "cuda": [(False, False), (True, False), (True, True)]}
TOLERANCES = {"cpu": (1e-5, 1e-3), "cuda": (2e-3, 0.1)}  # of the loss and of the gradients: float32, and bfloat16
TIE = 0.98  # "no slower", less the spread between two timings of the same code


def with_bitsandbytes(model):
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            settings = {"compress_statistics": False, "quant_type": "nf4"}
            packed = bnb.nn.Linear4bit(*layer.weight.shape[::-1], False, model.dtype, device="meta", **settings)
            packed.weight = bnb.nn.Params4bit(layer.weight.data, False, module=packed, **settings)
            model.model.set_submodule(name, packed.to(layer.weight.device))
    model.is_loaded_in_4bit = True
    return model


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def build(device):
    """Ours and theirs, with the same weights and the same random adapters."""
    torch.manual_seed(0)
    with torch.device(device):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        dense = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPES[device], use_cache=False), dtype=dtype)
    bases = quantize_model(copy.deepcopy(dense), QkitConfig("nf4", effort="fast")), with_bitsandbytes(dense)
    models = [peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train() for base in bases]
    for ours, theirs in zip(*map(trainable, models), strict=True):
        theirs.data.copy_(ours.data.normal_(std=0.02))
    return models


class Run:
    def __init__(self, model, optimizer, tokens, autocast):
        self.model, self.tokens, self.autocast, self.device = model, tokens, autocast, tokens.device.type
        self.optimizer = optimizer(trainable(model), lr=1e-12)  # so that the adapters stay equal from row to row

    def step(self, look=False):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        seen = (loss.detach(), torch.cat([p.grad.flatten() for p in trainable(self.model)])) if look else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        return seen

    def seconds(self):
        if self.device == "cpu":  # with one thread, the process's own time, which other work disturbs less
            clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
            start = clock()
            self.step()
            return clock() - start
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def peak_bytes(self):
        held = tree_leaves([self.model.state_dict(), list(self.optimizer.state.values())])
        storages = [tensor.untyped_storage() for tensor in held if isinstance(tensor, torch.Tensor)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) + self._added_bytes()

    def _added_bytes(self):
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step()
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            self.step()
        changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def compare(label, runs, device):
    """Prints a row, and says whether it meets the targets."""
    results = zip(*(run.step(look=True) for run in runs), strict=True)
    errors = [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in results]
    same = all(error < most for error, most in zip(errors, TOLERANCES[device], strict=True))
    # They take turns, so that a change of load or clock rate falls on both.
    times = zip(*([run.seconds() for run in runs] for _ in range(3 if device == "cpu" else 9)), strict=True)
    (ours, theirs), (our_peak, their_peak) = map(statistics.median, times), (run.peak_bytes() for run in runs)
    faults = {"DIFFERENT": not same, "SLOWER": theirs / ours < TIE, "LARGER": our_peak > their_peak}
    print(
        f"| {label} | {errors[0]:.0e} / {errors[1]:.0e} | {1e3 * ours:.1f} / {1e3 * theirs:.1f} | {theirs / ours:.2f} "
        f"| {our_peak / 1e6:.0f} / {their_peak / 1e6:.0f} |",
        *(name for name, found in faults.items() if found),
        flush=True,
    )
    return not any(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", nargs="?", choices=SHAPES, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--warm", action="store_true", help="only fill the caches of compiled kernels")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    device, met = options.device, []
    models = build(device)
    print(torch.cuda.get_device_name() if device == "cuda" else f"CPU, {options.threads} threads", torch.__version__)
    print("| Tokens | Recipe | Loss / gradients differ by | ms, ours / theirs | Speed-up | Peak MB, ours / theirs |")
    for autocast, frugal in RECIPES[device]:
        for model in models if frugal else ():
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        optimizers = (AdamW8bit, bnb.optim.AdamW8bit) if frugal else (torch.optim.AdamW,) * 2
        recipe = "autocast, " * autocast + ("checkpointing, AdamW8bit" if frugal else "torch's AdamW")
        for shape in BATCHES[device]:
            tokens = torch.randint(SHAPES[device]["vocab_size"], shape, device=device)
            runs = [Run(*each, tokens, autocast) for each in zip(models, optimizers, strict=True)]
            if options.warm:
                runs[0].step()
            else:
                met.append(compare(f"{shape[0]} × {shape[1]} | {recipe}", runs, device))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
