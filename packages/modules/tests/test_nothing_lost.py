"""A command never replaces what it reads, never mixes two models, and keeps all that belongs to the model."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from qkit_modules import QkitConfig, load
from qkit_modules.hf.tensor_files import TensorFiles
from qkit_modules.quantize.job import Job, write_checkpoint
from safetensors.torch import load_file, save_file
from tiny import TEXT, rel, save_tiny, tiny_model
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(3, 27).view(2, 12)
LAST = "model.layers.1.mlp.down_proj.weight"


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def but_the_card(folder):
    """The card names the source's folder, and the report has the card's checksum."""
    files = snapshot(folder)
    report = json.loads(files.pop("qkit_report.json"))
    del files["README.md"], report["checksums"]["README.md"], report["checksum"]
    return files, report


def quantize(source, output, at_block=None, **settings):
    """Calls `at_block[n]` when n blocks are finished, the embeddings being the last. Returns n at each report."""
    steps = []

    def progress(stage, done, _):
        if stage == "Quantizing blocks":
            steps.append(done)
            (at_block or {}).get(done, int)()

    write_checkpoint(Job(str(source), output, **{"format": "nf4"} | settings), progress)
    return steps


def interrupted(source, output, **settings):
    with pytest.raises(KeyboardInterrupt):
        quantize(source, output, {1: lambda: signal.default_int_handler(0, None)}, **settings)


def change_in_place(folder, name):
    """With the same size and the same time."""
    before, data = (path := folder / "model.safetensors").stat(), path.read_bytes()
    with path.open("r+b") as file:
        file.seek(data.index(load_file(path)[name].view(torch.uint8).numpy().tobytes()))
        file.write(b"\1\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


@pytest.fixture
def packed(llama, tmp_path):
    quantize(llama, tmp_path / "packed")
    return tmp_path / "packed"


@pytest.mark.parametrize("spelling", ["packed", "./packed/", "other/../packed", "link", "parent/packed", "~/packed"])
def test_an_export_never_replaces_its_model(qkit, packed, spelling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    os.mkdir("other")
    os.symlink("packed", "link")
    os.symlink(".", "parent")
    before = snapshot(packed)
    for model, output in (packed, spelling), (spelling, packed):
        with pytest.raises(SystemExit, match="must be apart from all that the command reads"):
            qkit("export", model, "-o", output, "--dense", "--overwrite")
    assert snapshot(packed) == before


def test_nor_is_any_other_input_replaced(qkit, llama, packed, tmp_path):
    qkit("export", packed, "-o", dense := tmp_path / "dense", "--dense")
    (linked := tmp_path / "linked").mkdir()  # like a snapshot in the Hub's cache
    for path in dense.iterdir():
        (linked / path.name).symlink_to(path)
    before = snapshot(dense)
    for arguments in (
        [dense],
        [linked],
        [llama, "--tokenizer", dense],
        [llama, "--calibration", dense / "tokenizer.json"],
    ):
        with pytest.raises(SystemExit, match="must be apart from all that the command reads"):
            qkit("quantize", *arguments, "-o", dense, "--format", "nf4", "--overwrite")
    assert snapshot(dense) == before
    qkit("quantize", dense, "-o", dense / "inside", "--format", "nf4")  # which replaces nothing
    assert before.items() < snapshot(dense).items()


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: change_in_place(folder, LAST),
        lambda folder: change_in_place(folder, "model.layers.0.mlp.down_proj.weight"),
        lambda folder: change_in_place(folder, "model.embed_tokens.weight"),
        lambda folder: save_tiny("llama", folder, initializer_range=0.1),
        lambda folder: os.truncate(folder / "model.safetensors", 5000),
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: (folder / "config.json").write_text("{}"),
    ],
    ids=["a block to come", "a finished block", "embeddings", "saved again", "cut", "removed", "config"],
)
def test_a_job_stops_if_its_source_changes(source, tmp_path, change):
    with pytest.raises(ValueError, match="changed while qkit was using it"):
        quantize(source, tmp_path / "out", {1: lambda: change(source)})
    assert not (tmp_path / "out").exists()


def test_a_source_is_known_by_its_contents(source, packed, tmp_path):
    quantize(source, tmp_path / "touched", {1: (source / "model.safetensors").touch})
    assert but_the_card(tmp_path / "touched") == but_the_card(packed)

    interrupted(source, tmp_path / "out")
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    change_in_place(source, LAST)
    with pytest.raises(ValueError, match=r"other settings \(the model was"):
        quantize(source, tmp_path / "out")
    assert quantize(copy, tmp_path / "out") == [1, 2, 3]
    assert but_the_card(tmp_path / "out") == but_the_card(packed)


def test_naming_a_default_or_copying_the_text_makes_no_other_job(llama, text, tmp_path):
    interrupted(llama, tmp_path / "out", format=None, calibration=text)
    (tmp_path / "recipe.toml").write_text('format = "trellis"')
    (tmp_path / "copy.txt").write_text(TEXT, "utf-16")
    named = {"bits": 4.0, "effort": "fast", "recipe": tmp_path / "recipe.toml", "tokenizer": str(llama)}
    named |= {"embedding_bits": 6, "head_bits": 6, "code": "bytesum"}
    assert quantize(llama, tmp_path / "out", format="trellis", calibration=tmp_path / "copy.txt", **named) == [1, 2, 3]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-900] + bytes(900), lambda data: data[::-1]],
    ids=["empty", "cut", "zeroed", "garbage"],
)
def test_a_damaged_finished_block_is_made_again(llama, packed, tmp_path, damage):
    interrupted(llama, tmp_path / "out")
    block = max(tmp_path.glob(".out.*/*.safetensors"), key=os.path.getsize)
    block.write_bytes(damage(block.read_bytes()))
    assert quantize(llama, tmp_path / "out") == [0, 1, 2, 3]
    assert snapshot(tmp_path / "out") == snapshot(packed)


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_a_killed_export_leaves_no_litter(qkit, packed, tmp_path):
    script = """
import os, sys
from qkit_modules import TrellisFormat
from qkit_modules.cli import main
number = int(sys.argv.pop())
TrellisFormat.dequantize = lambda *_: os.kill(os.getpid(), number)
main()
"""
    command = sys.executable, "-c", script, "export", packed, "--dense", "-o"
    asked, forced = (subprocess.Popen([*command, tmp_path / str(number), str(number)]) for number in (15, 9))
    assert (asked.wait(), forced.wait()) == (128 + 15, -9)
    assert [path.name.split(".")[1] for path in tmp_path.glob(".*")] == ["9"]  # it had no chance to clean up
    qkit("export", packed, "--dense", "-o", tmp_path / "9")
    assert {path.name for path in tmp_path.iterdir()} == {"packed", "9"}


def test_the_sources_other_files_are_kept(qkit, source, tmp_path):
    names = "LICENSE", "license.txt", "NOTICE", "USE_POLICY.md", "README.md", "preprocessor_config.json", "merges.txt"
    names += "processor_config.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"
    for name in (*names, "training_args.bin", "notes.txt"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps({"name": name}))
    qkit("quantize", source, "-o", tmp_path / "out", "--format", "nf4")
    qkit("export", tmp_path / "out", "-o", tmp_path / "dense", "--dense")
    kept = {*names, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    for folder in tmp_path / "out", tmp_path / "dense":
        written = snapshot(folder)
        assert written.keys() == kept | {"config.json", "model.safetensors", "qkit_report.json"}
        assert all(written[name] == (source / name).read_bytes() for name in kept - {"README.md"})
        assert written["README.md"].endswith((source / "README.md").read_bytes() + b"\n")


def test_generation_settings_that_the_source_kept_in_its_config(source, tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": [257, 3]}
    (source / "generation_config.json").unlink()
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    quantize(source, tmp_path / "out")
    for model in load(tmp_path / "out"), AutoModelForCausalLM.from_pretrained(tmp_path / "out"):
        assert settings.items() <= model.generation_config.to_dict().items()


def test_an_adapter_beside_a_model_is_part_of_it_in_every_command(qkit, source, packed, text, tmp_path):
    peft = pytest.importorskip("peft")
    for folder, command in (source, "quantize"), (packed, "export"):
        bare = qkit("eval", folder, "--text", text).out
        config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        (adapted := peft.get_peft_model(load(folder), config).eval()).save_pretrained(folder)
        for model in load(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32):
            assert rel(model(TOKENS).logits, adapted(TOKENS).logits) < 1e-5
        assert qkit("eval", folder, "--text", text).out != bare
        assert "An adapter in the folder is part of the model" in qkit("inspect", folder).err
        with pytest.raises(SystemExit, match=f"holds an adapter, which .* `qkit {command}` cannot keep"):
            qkit(command, folder, "-o", tmp_path / "out")
        (folder / "adapter_model.safetensors").unlink()
        with pytest.raises(ValueError, match=r"must have adapter_model\.safetensors"):
            load(folder)


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(torch.float8_e4m3fn, "weight_scale_inv"), (torch.float8_e4m3fn, "weight_scale"), (torch.int8, "SCB")],
)
def test_quantized_tensors_under_a_dense_config_are_refused(qkit, source, text, tmp_path, dtype, scales):
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors |= {LAST: (100 * tensors[LAST]).to(dtype), LAST.replace("weight", scales): torch.full((64, 1), 0.01)}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    for arguments in ("quantize", source, "-o", tmp_path / "out"), ("eval", source, "--text", text):
        with pytest.raises(SystemExit, match=r"its tensors are quantized, as .*down_proj"):
            qkit(*arguments)
    with pytest.raises(ValueError, match=r"its tensors are quantized, as .*down_proj"):
        AutoModelForCausalLM.from_pretrained(source, quantization_config=QkitConfig("nf4"))


def test_reads_grow_linearly_with_layers(text, tmp_path, monkeypatch):
    counts, read = [], TensorFiles.__getitem__

    def counting(files, name):
        counts[-1] += files.shapes[name].nbytes * (files.paths[0].parent == source)
        return read(files, name)

    monkeypatch.setattr(TensorFiles, "__getitem__", counting)
    for layers in 2, 3, 6:
        counts.append(0)
        source = save_tiny("llama", tmp_path / str(layers), num_hidden_layers=layers)
        quantize(source, source / "out", format="trellis", bits=2, calibration=text, calibration_tokens=256)
    block = 2 * sum(parameter.numel() for parameter in tiny_model("llama").model.layers[0].parameters())
    # Its digest, the trial run, sampling, the costs forward and backward, rounding, and the last check of the source.
    assert counts[1] - counts[0] == pytest.approx(7 * block, rel=0.01)
    assert counts[2] - counts[1] == pytest.approx(3 * (counts[1] - counts[0]), rel=0.02)
