import json
import math
import re
import shutil

import pytest
import torch
from qkit_modules import load
from qkit_modules.cli.terminal import printable
from qkit_modules.quantize import job
from safetensors.torch import load_file, save_file
from tiny import TEXT, save_tiny, tiny_tokenizer


def test_quantize_then_eval_and_generate(qkit, llama, text, tmp_path, device):
    out = tmp_path / "deep/out"
    printed = qkit("quantize", llama, "--bits", 3, "-o", out, "--calibration-tokens", 512)
    assert re.search(r"Quantizing blocks: 1/3, \d+:\d\d:\d\d left", printed.err)
    stored = load_file(out / "model.safetensors")
    bits = 8 * sum(t.nbytes for name, t in stored.items() if "norm" not in name and "multiplier" not in name)
    bits /= 2 * (4 * 64 * 64 + 3 * 64 * 112) + 258 * 64
    assert f"{bits:.2f} in the 15 quantized layers" in printed.out
    assert f"effort {'fast' if device == 'cpu' else 'best'}" in printed.out
    assert re.search(r"model.embed_tokens: \S+ bits, stored once for the head too", printed.out)
    assert 0 < float(re.search(r"KL divergence  +(\S+)", printed.out)[1]) < 0.1
    answer = qkit("generate", out, job.PROMPT, "--max-new-tokens", 64).out
    assert answer.split()
    assert printed.out.split()[-len(answer.split()) :] == answer.split()

    result = json.loads(qkit("eval", out, "--text", text, "--reference", llama, "--json", "--windows", 3).out)
    windows = torch.tensor(tiny_tokenizer()(TEXT)["input_ids"][: 3 * 96], device=device).view(3, 96)
    with torch.no_grad():
        ours, theirs = (load(path, device, torch.float32)(windows, labels=windows) for path in (out, llama))
    logs = [each.logits[:, :-1].log_softmax(-1).flatten(0, 1) for each in (ours, theirs)]
    assert result.pop("kl_p99") > result["kl"]
    assert result == {
        "tokens": 3 * 95,
        "top1": pytest.approx((logs[0].argmax(-1) == logs[1].argmax(-1)).float().mean().item(), abs=1 / 95),
        "perplexity": pytest.approx(math.exp(ours.loss), rel=1e-4),
        "reference_perplexity": pytest.approx(math.exp(theirs.loss), rel=1e-4),
        "kl": pytest.approx(torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True).item(), rel=1e-2),
    }
    warm = [qkit("generate", out, "-p", "the", "--temperature", 1, "--seed", seed).out for seed in (1, 1, 2)]
    assert warm[0] == warm[1] != warm[2]


def test_only_a_checkpoint_is_replaced_and_only_when_asked(qkit, llama, text, tmp_path):
    arguments = "quantize", llama, "--calibration", text, "--effort", "fast", "-o"
    qkit(*arguments, tmp_path)  # an empty folder holds nothing to lose
    with pytest.raises(SystemExit, match=r"exists: .* --overwrite"):
        qkit(*arguments, tmp_path)
    qkit(*arguments, tmp_path, "--overwrite", "--bits", 2)
    assert load(tmp_path).model.layers[0].mlp.up_proj.format.spec.code.K == 2
    for precious in (llama, text):
        with pytest.raises(SystemExit, match="is not a qkit checkpoint, so it is never replaced"):
            qkit(*arguments, precious, "--overwrite")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match=r"holds notes\.txt, which qkit did not write"):
        qkit(*arguments, tmp_path, "--overwrite")
    with pytest.raises(SystemExit, match="already quantized"):
        qkit("quantize", tmp_path, "-o", tmp_path / "twice")


@pytest.fixture
def refused(qkit, tmp_path, monkeypatch):
    """Checks that `qkit quantize` gives up in one line before it starts any work."""
    monkeypatch.setattr(job, "work_for", lambda *_, **__: pytest.fail("the work started"))

    def check(message, *arguments):
        with pytest.raises(SystemExit, match=f"^qkit: .*{message}"):
            qkit("quantize", "-o", tmp_path / "out", *arguments)
        assert not (tmp_path / "out").exists()

    return check


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bits", 9], "bits must be from 1 to 8, got 9"),
        (["--bits", 0], "got 0"),
        (["--bits", 8.5], "got 8.5"),
        (["--bits", "nan"], "got nan"),
        (["--effort", "heroic"], "effort must be one of fast, best, got 'heroic'"),
        (["--format", "nf3"], "format must be one of .*trellis, got 'nf3'"),
        (["--device", "cuda:99"], "device must be one that this machine has, got 'cuda:99'"),
        (["--device", "meta"], "device must be one that this machine has, got 'meta'"),
        (["--calibration", "absent.txt"], "cannot read the text file absent.txt"),
        (["--calibration-tokens", 0], "calibration-tokens must be at least 256, got 0"),
        (["--format", "nf4", "--bits", 3], "bits must be 4 for format 'nf4', got 3"),
        (["--exclude", "q_prj"], "each pattern must match a layer, such as .* but 'q_prj' matches none"),
        (["--exclude", "*"], "no layer that can be quantized"),
        (["--seed", -1], "seed must be at least 0"),
    ],
)
def test_impossible_parameters(refused, llama, arguments, message):
    refused(message, llama, *arguments)


def test_unknown_and_broken_models(refused, llama, tmp_path):
    refused("'nobody/nothing' is neither a folder nor a model", "nobody/nothing")
    refused("must be a folder with a config.json", tmp_path)
    folder = shutil.copytree(llama, tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.inf
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    refused("weights must be finite, but model.layers.1.mlp.up_proj.weight", folder)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    refused("disagrees with its config", folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused("pickled weights are never opened", folder)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    refused("tokenizer", folder)


def changed(source, folder, name, **entries):
    path = shutil.copytree(source, folder) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    return folder


def test_a_model_that_cannot_be_built_or_fed(refused, llama, text, tmp_path):
    refused("cannot build the model in .* KeyError", changed(llama, tmp_path / "a", "config.json", hidden_act="nope"))
    small = save_tiny("llama", tmp_path / "b", vocab_size=200, bos_token_id=1, eos_token_id=2)
    refused("the tokenizer must fit the model's 200 embeddings", small, "--calibration", text)


@pytest.mark.parametrize(
    ("name", "entries", "sample"),
    [
        ("config.json", {"attn_implementation": "someone/some-kernel"}, True),  # code on the Hub: never fetched
        ("generation_config.json", {"num_return_sequences": 2, "do_sample": True}, True),
        ("generation_config.json", {"return_dict_in_generate": True, "stop_strings": ["42"]}, True),
        ("tokenizer_config.json", {"chat_template": "{{ raise_exception('needs a system message') }}"}, False),
        ("config.json", {"max_position_embeddings": 32}, False),
    ],
)
def test_odd_settings_do_not_fail_a_finished_job(qkit, llama, text, tmp_path, name, entries, sample):
    source, out = changed(llama, tmp_path / "model", name, **entries), tmp_path / ("long" * 62)
    report = qkit("quantize", source, "-o", out, "--calibration", text, "--effort", "fast").out
    assert "KL divergence" in report
    assert ("(no sample: " not in report) == sample
    assert qkit("generate", out, "the", "--raw", "--temperature", 1e-45) == qkit("generate", out, "the", "--raw")


def test_a_models_own_code_runs_only_when_asked(refused, qkit, llama, text, tmp_path, monkeypatch):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    refused("needs its own Python code", folder)
    monkeypatch.undo()
    qkit("quantize", folder, "-o", tmp_path / "out", "--calibration", text, "--effort", "fast", "--trust-remote-code")
    assert type(load(tmp_path / "out", trust_remote_code=True)).__name__ == "OwnModel"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.txt", b"only a few words", "too short: it must have at least 256 tokens, and has 16"),
        ("a.txt", TEXT.encode("latin-1"), "must be text in UTF-8"),
        ("a.txt", "words".encode("utf-16-le"), "holds zero bytes"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2 of .* with a "text" string'),
        ("a.jsonl", rb'{"text": "cut \ud83d"}', "line 1 of .* must be valid Unicode"),
    ],
    ids=["empty", "short", "latin-1", "no mark", "no field", "half a pair"],
)
def test_unusable_text(refused, llama, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    refused(message, llama, "--calibration", tmp_path / name)


def test_doctor_names_the_kernels_and_the_reason(qkit, device, monkeypatch):
    assert re.search(r"trellis matmul +" + ("C..," if device == "cpu" else "CUDA C.."), qkit("doctor").out)
    monkeypatch.setattr("qkit_blockwise._runtime.native.library", lambda: None)
    assert re.search(r"NF4 and FP4 matmul +PyTorch.*without a C.. compiler", qkit("doctor", "--device", "cpu").out)


def test_temperature_0_takes_the_likeliest_token_whatever_the_settings(qkit, llama, tmp_path, device):
    settings = {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "num_beams": 3, "do_sample": True}
    folder = changed(llama, tmp_path / "model", "generation_config.json", **settings)
    model, tokens = load(llama, device), tiny_tokenizer()("the the")["input_ids"]
    for _ in range(12):
        tokens.append(int(model(torch.tensor([tokens], device=device)).logits[0, -1].argmax()))
    assert len(set(tokens[7:])) < 12
    answer = printable(tiny_tokenizer().decode(tokens[7:]))
    assert qkit("generate", folder, "the the", "--max-new-tokens", 12).out == f"{answer}\n"


def test_a_pattern_that_does_nothing_says_so(qkit, tmp_path):
    source, options = (
        save_tiny("gpt2", tmp_path / "source"),
        ("--format", "nf4", "--include", "mlp", "--include", "wpe"),
    )
    with pytest.warns(UserWarning, match="'wpe': it does nothing.*outside the decoder blocks"):
        assert "it does nothing" in qkit("quantize", source, "-o", tmp_path / "out", *options).out
