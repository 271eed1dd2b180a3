"""`--effort best`, and jobs spread over processes."""

import subprocess
import sys

import pytest
import torch
from qkit_modules import QkitConfig, TrellisFormat, load, quantize_model
from qkit_modules.evaluation.perplexity import evaluate
from qkit_modules.formats import trellis
from qkit_modules.hf.swap import swap_in
from qkit_modules.quantize import job
from qkit_modules.quantize.calibration.gradients import output_sensitivities
from qkit_modules.quantize.calibration.hessians import Drift
from qkit_modules.quantize.job import Job, write_checkpoint
from qkit_modules.quantize.passes.packer import Packer
from qkit_modules.quantize.passes.sequential import quantize_in_order
from qkit_modules.quantize.plan import plan_model
from qkit_modules.quantize.ranks import Ranks
from qkit_modules.quantize.recipe import Recipe
from tiny import rel, save_tiny, tiny_model


@pytest.fixture(autouse=True)
def _short_trellis(monkeypatch):
    """The long one takes ten times as long, and is not what these test."""
    monkeypatch.setitem(trellis._L, "best", trellis._L["fast"])


def silent(*_):
    pass


def kl(model, original):
    windows = torch.randint(256, (8, 64), generator=torch.Generator().manual_seed(1))
    return evaluate(model, original, list(windows), silent).kl


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "falcon", "gpt_oss", "mamba"])
def test_best_beats_fast(kind, device):
    windows, original, scores = torch.randint(256, (24, 64)), tiny_model(kind).to(device), []
    for effort in ("fast", "best"):
        model = quantize_model(tiny_model(kind).to(device), QkitConfig(bits=2, effort=effort), calibration=windows)
        assert not any(p.grad is not None or "forward" in vars(m) for m in model.modules() for p in m.parameters())
        scores.append(kl(model, original))
    assert scores[1] < 0.95 * scores[0]


def test_each_layer_sees_the_inputs_of_the_quantized_model(monkeypatch):
    model, windows, seen, expected = tiny_model("llama"), torch.randint(256, (50, 90)), [], []
    plan, quantize = plan_model(model, Recipe(bits=2, include=("*",))), TrellisFormat.quantize
    monkeypatch.setattr(TrellisFormat, "quantize", lambda f, w, h, seed: seen.append(h) or quantize(f, w, h, seed))
    blocks = quantize_in_order(Packer(model, plan, 0, Ranks(), {}), windows, {}, lambda place: {}, silent)
    swap_in(model, {name: weight for _, block in blocks for name, weight in block.items()})
    for name in plan.formats:
        model.get_submodule(name).register_forward_pre_hook(lambda _, args: expected.append(args[0].flatten(0, 1)))
    with torch.no_grad():
        model(windows)
    assert len(expected) == 15
    for hessian, x in zip(seen, expected, strict=True):
        assert rel(hessian, x.T @ x / len(x)) <= 1e-4


def test_the_correction_undoes_a_linear_drift():
    original, weight, drift = torch.randn(20000, 16), torch.randn(8, 16), Drift()
    x = original @ (torch.eye(16) + 0.05 * torch.randn(16, 16))
    drift.add(x, original)
    wanted, corrected = original @ weight.T, weight + weight @ drift.take()[1]
    assert rel(x @ corrected.T, wanted) < 0.05 * rel(x @ weight.T, wanted)


def test_a_layer_is_given_only_part_of_the_correction(monkeypatch):
    model, seen = tiny_model("llama"), []
    plan, quantize, take = plan_model(model, Recipe(bits=2)), TrellisFormat.quantize, Drift.take
    monkeypatch.setattr(Drift, "take", lambda drift: (hessian := take(drift)[0], torch.eye(len(hessian))))
    monkeypatch.setattr(TrellisFormat, "quantize", lambda f, w, h, seed: seen.append(w) or quantize(f, w, h, seed))
    windows = torch.randint(256, (4, 32))
    list(quantize_in_order(Packer(model, plan, 0, Ranks(), {}), windows, {}, lambda place: {}, silent))
    assert len(seen) == 14
    for name, aim in zip(plan.formats, seen, strict=True):
        torch.testing.assert_close(aim, 1.4 * model.get_submodule(name).weight)


def test_sensitivity_predicts_the_divergence():
    model, changed, windows = tiny_model("llama"), tiny_model("llama"), torch.randint(256, (40, 64))
    layer, other = (each.model.layers[1].mlp.down_proj for each in (model, changed))
    other.weight.data += 0.01 * torch.randn_like(other.weight)
    measured, inputs = evaluate(changed, model, list(windows), silent).kl, []
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].detach()))
    g = output_sensitivities(model, [layer], windows, 0, silent)[layer] / windows.numel()
    errors = torch.cat(inputs) @ (other.weight - layer.weight).detach().T
    assert ((errors @ g) * errors).sum(1).mean().item() / 2 == pytest.approx(measured, rel=0.25)


def best_job(source, output, text, device, **settings):
    return Job(str(source), output, bits=2.5, effort="best", calibration=text, device=device, **settings)


def test_a_job_stopped_in_any_stage_gives_the_same_bytes(text, tmp_path, device):
    llama = save_tiny("llama", tmp_path / "source", torch.float32)  # bfloat16 would round the tuning of norms away
    written = write_checkpoint(best_job(llama, tmp_path / "unbroken", text, device), silent)
    assert written.run.remarks["Recovery"].startswith("lowered")
    assert not torch.equal(*(load(path).model.norm.weight for path in (llama, written.folder)))
    for stop in ("Measuring sensitivity", "Quantizing blocks", "Recovering"):

        def progress(stage, done, total, stop=stop):
            if (stage, done) == (stop, 1):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            write_checkpoint(best_job(llama, tmp_path / "out", text, device), progress)
    write_checkpoint(best_job(llama, tmp_path / "out", text, device), silent)
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")


def test_statistics_of_bfloat16_inputs_are_summed_in_float32(device):
    x, original, drift = *torch.randn(2, 300, 2100, device=device).bfloat16(), Drift()
    drift.add(x, original := (x + original / 8))
    assert rel(drift.sums[0].tril(), (x.double().T @ x.double()).tril()) < 1e-5
    assert rel(drift.sums[1], x.double().T @ (original.double() - x.double())) < 1e-3  # a few differences round


def test_what_needs_the_whole_model_is_left_out(qkit, llama, text, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "fits", lambda size, device: False)
    arguments = "quantize", llama, "-o", tmp_path, "--effort", "best", "--calibration", text
    report = qkit(*arguments, "--bits", 2.5).out
    assert "both need the whole model in memory" in report
    assert "a mean of 2.4" in report or "a mean of 2.500" in report


RANK = """
import os, sys, torch
from qkit_modules.cli import main
from qkit_modules.formats import trellis
from qkit_modules.quantize.passes import rounding

torch.set_num_threads(1)
trellis._L["best"] = trellis._L["fast"]
quantize, sensitivities, done = trellis.quantize_matrix, rounding.sensitivities_of, []
trellis.quantize_matrix = lambda *args, **kwargs: done.append(1) or quantize(*args, **kwargs)
if os.environ["RANK"] == os.environ["DYING_RANK"]:
    rounding.sensitivities_of = lambda run, place: os._exit(9) if place == 1 else sensitivities(run, place)
try:
    main()
finally:
    print(f"<quantized {len(done)}>", flush=True)
"""


@pytest.mark.slow
def test_torchrun_gives_the_bytes_of_one_process_even_after_a_rank_dies(llama, text, tmp_path, device, monkeypatch):
    (tmp_path / "rank.py").write_text(RANK)
    ranks, threads = 2 if device == "cpu" else 1, torch.get_num_threads()  # NCCL refuses two ranks on one GPU
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "rank.py", "quantize", llama]
    command += ["-o", tmp_path / "out", "--bits=2.5", "--effort=best", "--calibration", text, "--device", device]
    torch.set_num_threads(1)
    try:
        write_checkpoint(best_job(llama, tmp_path / "alone", text, device), silent)
    finally:
        torch.set_num_threads(threads)

    monkeypatch.setenv("DYING_RANK", str(ranks - 1))
    assert subprocess.run(command, capture_output=True, timeout=300).returncode
    assert not (tmp_path / "out").exists()
    monkeypatch.setenv("DYING_RANK", "")
    resumed = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert resumed.returncode == 0, resumed.stderr
    assert weights(tmp_path / "out") == weights(tmp_path / "alone")
    assert resumed.stdout.count("Wrote") == 1
    assert all(f"<quantized {count}>" in resumed.stdout for count in ((6, 2) if ranks == 2 else (8,)))
