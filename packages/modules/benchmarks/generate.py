"""Generating from SmolLM2-135M in NF4, beside float32 and bitsandbytes. It downloads the model."""

import tempfile
from functools import partial

import torch
from qkit_modules import Decoder, QkitConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

DEVICES = ("cpu",)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 5


def setup(source, tokens):
    def load(config=None):
        options = {"dtype": torch.float32, "device_map": "cpu", "quantization_config": config}
        return AutoModelForCausalLM.from_pretrained(source, **options)

    packed, dense = load(QkitConfig("nf4")), load()
    prompt = torch.randint(3, dense.config.vocab_size, (1, PROMPT_TOKENS))
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens, "do_sample": False}

    def contender(model, generator):
        model.generation_config.eos_token_id = None
        held = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}  # a tied head counts once
        return {"run": partial(generator.generate, prompt, **options), "bytes": tokens * sum(held.values())}

    @torch.no_grad()
    def check(text):
        """One plain pass over the text must find each new token the likeliest. Near ties may go either way."""
        logits, new = packed(text[:, :-1]).logits[0, PROMPT_TOKENS - 1 :], text[0, PROMPT_TOKENS:]
        return [(len(new), tokens, 0), (logits.gather(1, new[:, None])[:, 0], logits.amax(1), 1e-4)]

    def theirs(_):
        model = load(BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
        same_logits = torch.no_grad()(lambda _: (model(prompt).logits, packed(prompt).logits, 0.02))
        return contender(model, model) | {"check": same_logits}

    return {
        "ours": contender(packed, Decoder(packed)),
        "check": check,
        "peers": {"bitsandbytes": theirs},
        "baselines": {
            "float32 in Decoder": contender(dense, Decoder(dense)),
            "float32 in transformers": contender(dense, dense),
        },
        "items": (tokens, "tokens"),
    }


def tiny_setup(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, **sizes)).save_pretrained(folder)
    return setup(folder, 4)


def cases(device, quick):
    if not quick:
        yield {"name": "NF4", "params": {"model": MODEL.partition("/")[2]}, "setup": partial(setup, MODEL, 32)}
        return
    with tempfile.TemporaryDirectory() as folder:
        yield {"name": "NF4", "params": {"model": "a tiny Llama"}, "setup": partial(tiny_setup, folder)}
