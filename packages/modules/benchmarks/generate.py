"""SmolLM2's tokens a second on the CPU in float32, in our NF4, and in bitsandbytes' if it is installed."""

import importlib.util
import time

import torch
from qkit_modules import QkitConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32

configs = {"float32": None, "qkit NF4": QkitConfig("nf4")}
if importlib.util.find_spec("bitsandbytes"):
    configs["bitsandbytes NF4"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
models = {
    name: AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, device_map="cpu", quantization_config=config)
    for name, config in configs.items()
}
prompt = AutoTokenizer.from_pretrained(MODEL)("The sky is blue because", return_tensors="pt")
with torch.no_grad():
    ours, *others = (model(**prompt).logits for name, model in models.items() if "NF4" in name)
assert all((ours - other).norm() < 0.02 * other.norm() for other in others)

best = dict.fromkeys(models, 0.0)
for _ in range(3):  # in turn, so that a busy moment falls on all alike
    for name, model in models.items():
        start = time.perf_counter()
        model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        best[name] = max(best[name], TOKENS / (time.perf_counter() - start))
print(f"| {torch.get_num_threads()} threads | tokens/s |\n| --- | --- |")
print("\n".join(f"| {name} | {speed:.1f} |" for name, speed in best.items()))
