"""An NF4 LoRA step beside that of bitsandbytes: forward, backward and optimizer, with rank 16 on every linear layer.

The weights are random: SmolLM2-135M's shape in float32 on a CPU, and four blocks of Llama-2-7B's in bfloat16 on a GPU.
Memory counts the tensors of the model and optimizer, and the most that a step adds.
"""

import copy
import functools

import peft
import torch
from qkit_blockwise.optim import AdamW8bit
from qkit_modules import QkitConfig, QuantizedLinear, quantize_model
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig

from ._models import TINY

NEEDS = ("peft",)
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


def with_bitsandbytes(bnb, model):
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


def dequantized(model):
    model = quantize_model(model, QkitConfig("nf4"))
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, False, "meta")
            plain.weight = torch.nn.Parameter(layer.dequantize().to(model.dtype))
            model.set_submodule(name, plain)
    return model


def adapted(base, frugal):
    """Every model gets the same random adapters."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    torch.manual_seed(0)
    for parameter in trainable(model):
        parameter.data.normal_(std=0.02)
    if frugal:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return model


class Run:
    def __init__(self, model, optimizer, tokens, autocast):
        self.model, self.tokens, self.autocast, self.device = model, tokens, autocast, tokens.device.type
        self.optimizer = optimizer(trainable(model), lr=1e-12)  # so that the adapters stay equal

    def step(self, look=False):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        seen = (loss.detach(), torch.cat([p.grad.flatten() for p in trainable(self.model)])) if look else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        return seen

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


def setup(dense, shape, autocast, frugal):
    tokens = torch.randint(dense().config.vocab_size, shape, device=dense().device)

    def run_of(pack, eight_bit):
        model = adapted(pack(copy.deepcopy(dense())), frugal)
        return Run(model, eight_bit if frugal else torch.optim.AdamW, tokens, autocast)

    want = run_of(dequantized, AdamW8bit).step(look=True)

    def contender(run):
        def check(_):
            return list(zip(run.step(look=True), want, TOLERANCES[run.device], strict=True))

        return {"run": run.step, "check": check, "figures": lambda: {"peak MB": run.peak_bytes() / 1e6}}

    def theirs(bnb):
        return contender(run_of(functools.partial(with_bitsandbytes, bnb), bnb.optim.AdamW8bit))

    ours = contender(run_of(lambda model: quantize_model(model, QkitConfig("nf4")), AdamW8bit))
    return {"ours": ours, "check": ours["check"], "peers": {"bitsandbytes": theirs}}


def cases(device, quick):
    @functools.cache
    def dense():
        config = LlamaConfig(**TINY | {"num_hidden_layers": 1} if quick else SHAPES[device.type], use_cache=False)
        with device:
            return AutoModelForCausalLM.from_config(
                config, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16
            )

    for autocast, frugal in RECIPES[device.type]:
        for shape in [(1, 8)] if quick else BATCHES[device.type]:
            yield {
                "name": "autocast, " * autocast + ("checkpointing, AdamW8bit" if frugal else "torch's AdamW"),
                "params": {"tokens": shape[0] * shape[1]},
                "setup": functools.partial(setup, dense, shape, autocast, frugal),
                "items": (shape[0] * shape[1], "tokens"),
                "eager": True,
            }
