"""The real vLLM, on a CPU. `nox -s vllm` installs it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from qkit_modules import load
from safetensors.torch import load_file, save_file
from tiny import save_tiny

pytestmark = pytest.mark.peer

HERE, PROMPTS = Path(__file__).parent, [[*range(3, 15)], [40, 9, 17], [7]]
ON_CPU = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_ALLOW_INSECURE_SERIALIZATION"), "1"),
    **dict.fromkeys(("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_USE_AOT_COMPILE"), "0"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}
SMALL = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
SMALL |= {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.05}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
WIDE |= {"initializer_range": 0.04, "num_hidden_layers": 1}
QUICK = "--effort", "fast", "--calibration-tokens", 256


@pytest.fixture(autouse=True)
def _with_stand_ins(tmp_path, monkeypatch):
    """Makes `vllm_on_cpu` a plugin, since the ranks' processes need it too."""
    (info := tmp_path / "vllm_on_cpu-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm-on-cpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nvllm_on_cpu = vllm_on_cpu:register\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{HERE}", prepend=os.pathsep)


def run(folder, compiled=False, **more):
    settings = SMALL | {"model": str(folder), "skip_tokenizer_init": True, "enforce_eager": not compiled} | more
    settings["compilation_config"] = {"custom_ops": ["none"]}
    command = [sys.executable, HERE / "vllm_on_cpu.py", json.dumps(settings), json.dumps(PROMPTS)]
    return subprocess.run(command, env=os.environ | ON_CPU, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def greedy(model, prompt):
    tokens, total = torch.tensor([prompt]), 0.0
    for _ in range(8):
        best = model(tokens).logits[0, -1].log_softmax(-1).max(-1)
        tokens, total = torch.cat([tokens, best.indices.view(1, 1)], 1), total + best.values.item()
    return tokens[0, len(prompt) :].tolist(), total


@torch.no_grad()
def check(folder, slow=(), **settings):
    """Returns each rank's packed layers. `slow` has a phrase from each warning that is expected."""
    done = run(folder, **settings)
    assert done.returncode == 0, done.stdout[-6000:]
    found = json.loads(done.stdout.rpartition("\nRESULT ")[2].splitlines()[0])
    model = load(folder)
    tokens, logprobs = zip(*(greedy(model, prompt) for prompt in PROMPTS), strict=True)
    assert found["tokens"] == list(tokens)
    assert found["logprobs"] == pytest.approx(logprobs, abs=2e-3)
    warned = [line for line in done.stdout.splitlines() if "Warning: qkit slow path" in line]
    assert {next((phrase for phrase in slow if phrase in line), line) for line in warned} == set(slow)
    return found["packed"]


@pytest.fixture
def quantized(qkit, tmp_path):
    def make(kind, *options, **changes):
        qkit("quantize", save_tiny(kind, tmp_path / "source", **changes), "-o", tmp_path / "model", *options)
        return tmp_path / "model"

    return make


def count(packed, word):
    return sum(word in name for name in packed)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_a_mixture_of_experts(quantized, backend, compiled):
    (packed,) = check(quantized("qwen3_moe", *QUICK), compiled=compiled, model_impl=backend)
    assert [count(packed, word) for word in ("qkit_experts", "qkv_proj", "o_proj", "lm_head.qkit_product")] == [
        2,
        2,
        2,
        1,
    ]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_mixed_widths_and_a_tied_packed_table(quantized, compiled):
    (packed,) = check(quantized("llama", "--bits", 3.5, *QUICK), compiled=compiled)
    assert [count(packed, word) for word in ("_proj", "embed_tokens.qkit_lookup", "lm_head.qkit_product")] == [8, 1, 1]


@pytest.mark.parametrize(
    ("kind", "format"),
    [("qwen2", "nf4"), ("gemma3_text", "trellis"), ("mixtral", "nf4"), ("gpt_oss", "mxfp4"), ("phi3", "int8")],
)
def test_other_formats_and_families(quantized, kind, format):
    (packed,) = check(quantized(kind, "--format", format, *QUICK * (format == "trellis")))
    assert count(packed, "_proj") + 2 * count(packed, "qkit_experts") == 8


def test_a_fused_layer_may_be_partly_dense_and_another_wholly(quantized):
    (packed,) = check(quantized("qwen2", "--format", "nf4", "--exclude", "*.k_proj", "--exclude", "*.down_proj"))
    assert [count(packed, word) for word in ("qkv_proj", "down_proj")] == [2, 0]


def test_exl3():
    (packed,) = check(HERE / "data/foreign/exl3-mcg")
    assert [count(packed, word) for word in ("_proj", "lm_head.qkit_product")] == [4, 1]


@pytest.mark.parametrize("experts_apart", [False, True], ids=["tensor", "expert"])
def test_two_ranks(quantized, experts_apart):
    folder = quantized("qwen3_moe", *QUICK, **WIDE, num_key_value_heads=1 + 3 * experts_apart)
    ranks = check(
        folder, ["[258, 256] in trellis cannot be cut"], tensor_parallel_size=2, enable_expert_parallel=experts_apart
    )
    widths = [width for packed in ranks for name, width in packed.items() if "qkv_proj" in name]
    assert widths == [128 + 2 * (128 if experts_apart else 64)] * 2


@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_a_damaged_checkpoint_is_refused(tmp_path, damage):
    folder = shutil.copytree(HERE / "data/checkpoint-v2", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    scales = tensors.pop(name := next(name for name in tensors if name.endswith("SV")))
    save_file(tensors | ({name: scales[1:]} if damage == "misshapen" else {}), folder / "model.safetensors")
    done = run(folder)
    assert done.returncode
    assert f"{name} {'is missing' if damage == 'missing' else 'must have shape'}" in done.stdout


@torch.no_grad()
def test_vllm_serve_needs_no_flag_for_qkit(quantized):
    import openai

    folder = quantized("llama", "--format", "nf4")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host=127.0.0.1", f"--port={port}", *options]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(
        [*command, "--enforce-eager", '-cc={"custom_ops":["none"]}'], env=os.environ | ON_CPU
    ) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(1)
            options = {"max_tokens": 8, "temperature": 0, "extra_body": {"return_token_ids": True}}
            answer = client.completions.create(model=str(folder), prompt=PROMPTS[0], **options)
        finally:
            server.terminate()
    assert answer.choices[0].token_ids == greedy(load(folder), PROMPTS[0])[0]
