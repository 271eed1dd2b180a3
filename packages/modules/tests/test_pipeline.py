import contextlib
import threading

import pytest
import qkit_modules
import torch
from qkit_modules import TrellisFormat
from qkit_modules.hf.swap import packed_parts
from qkit_modules.quantize.calibration import tokens as calibration
from qkit_modules.quantize.calibration.hessians import ExpertHessians
from qkit_modules.quantize.calibration.lockstep import Feed, blocks_in_turn
from qkit_modules.quantize.job import Job, write_checkpoint
from qkit_modules.quantize.passes.packer import Packer
from qkit_modules.quantize.passes.rounding import quantize_blocks
from qkit_modules.quantize.plan import plan_model
from qkit_modules.quantize.ranks import Ranks
from qkit_modules.quantize.recipe import Recipe
from tiny import ARCHITECTURES, rel, save_tiny, tiny_model, tiny_tokenizer, with_decoded_weights
from torch import nn


def silent(*_):
    pass


def plan_of(model):
    return plan_model(model, Recipe())


@contextlib.contextmanager
def same_experts(model, original):
    """The original takes the experts that the model has just taken, since a token near a tie could take others."""
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, qkit_modules.Experts):
                chosen, twin = [], original.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args, to=chosen: to.append(args[1:])))
                hooks.enter_context(twin.register_forward_pre_hook(lambda _, args, of=chosen: (args[0], *of.pop())))
        yield


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_any_architecture_round_trips(kind, tmp_path, device):
    source = save_tiny(kind, tmp_path / "source")
    job = Job(str(source), tmp_path / "out", bits=6, effort="fast", calibration_tokens=512, device=device)
    written = write_checkpoint(job, silent)
    model, original = (qkit_modules.load(path, device, torch.float32) for path in (job.output, source))
    assert packed_parts(model).keys() == written.formats.keys()
    assert len(written.formats) >= (2 if kind == "mamba" else 8)
    assert not [name for name in written.run.plan.dense if ".experts." in name]

    tokens = torch.randint(256, (2, 24), device=device)
    with torch.no_grad():
        with same_experts(model, original):
            logits, dense = model(tokens).logits, original(tokens).logits
        assert 1e-4 < rel(logits, dense) < 0.1
        assert ((logits - dense).norm(dim=-1) / dense.norm(dim=-1)).max() < 0.2
        assert rel(logits, with_decoded_weights(original, model)(tokens).logits) <= 1e-4
    generated = [each.generate(tokens[:1], max_new_tokens=4, do_sample=False) for each in (model, original)]
    assert torch.equal(*generated)


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt2"])
def test_hessians_are_those_of_the_whole_original_model(kind, monkeypatch):
    model, windows, expected, seen = tiny_model(kind, intermediate_size=300), torch.randint(256, (50, 90)), {}, {}
    plan, hooks = plan_model(model, Recipe(include=("*",))), []
    assert "lm_head" in plan.formats
    for name in plan.formats:

        def record(layer, args, name=name):
            expected[name] = args[0].flatten(0, 1).T @ args[0].flatten(0, 1) / windows.numel()

        hooks.append(model.get_submodule(name).register_forward_pre_hook(record))
    with torch.no_grad():
        model(windows)
    for hook in hooks:
        hook.remove()

    def watch(form, weight, hessian, seed, quantize=TrellisFormat.quantize):
        seen[weight.data_ptr()] = hessian
        return quantize(form, weight, hessian, seed)

    monkeypatch.setattr(TrellisFormat, "quantize", watch)
    results = [name for _, block in quantize_blocks(Packer(model, plan, 0, Ranks(), {}), windows) for name in block]
    assert results == list(plan.formats)
    for name in results:
        assert rel(seen[model.get_submodule(name).weight.data_ptr()], expected[name]) <= 1e-5


def test_layers_that_cannot_be_swapped_stay_dense_with_a_reason():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny_model("llama")
    first, second = model.model.layers
    first.mlp.up_proj = Doubled(64, 112)
    second.self_attn.k_proj.weight = second.self_attn.q_proj.weight
    second.mlp.forward = lambda x: x @ second.mlp.up_proj.weight.T @ second.mlp.down_proj.weight.T
    second.extra = nn.Linear(64, 4)
    assert {name.removeprefix("model."): reason for name, reason in plan_of(model).dense.items()} == {
        "embed_tokens": "it is packed only if --embedding-bits or a pattern asks",
        "lm_head": "it is packed only if --head-bits or a pattern asks",
        "layers.0.mlp.up_proj": "it does more than a matrix product",
        "layers.1.self_attn.q_proj": "its weight is shared with another layer",
        "layers.1.self_attn.k_proj": "its weight is shared with another layer",
        "layers.1.mlp.up_proj": "the model reads its weight directly",
        "layers.1.mlp.down_proj": "the model reads its weight directly",
        "layers.1.extra": "too small: packed, it would take more than 16 bits a weight",
    }


def test_only_real_routers_and_only_blocks_that_run():
    model = tiny_model("mixtral", num_local_experts=64)  # as many experts as attention has outputs
    model.tower = nn.ModuleList([nn.Linear(2048, 2048)])
    model.model.layers[0].mlp.second_gate = nn.Linear(64, 64)
    plan = plan_of(model)
    assert len(plan.formats) == 12
    assert plan.dense["tower.0"] == "outside the decoder blocks"
    assert plan.dense["model.layers.0.mlp.second_gate"] == "it routes tokens to experts"


def test_each_expert_calibrates_on_its_own_tokens_and_borrows_if_it_has_none():
    experts = tiny_model("mixtral").model.layers[0].mlp.experts
    x, ids = torch.randn(6000, 64), torch.arange(6000)[:, None] % 2
    x[::2, :32] *= 5
    hessians = ExpertHessians(experts)
    with torch.no_grad():
        hessians.add(experts, (x, ids, torch.ones(6000, 1)), {})
        hidden = experts._apply_gate(x[::2] @ experts.gate_up_proj[0].T)
    (up, down), note = hessians.take()
    assert rel(up[0], x[::2].T @ x[::2]) < 0.01
    assert rel(up[1], x[1::2].T @ x[1::2]) < 0.1
    assert rel(down[0], hidden.T @ hidden) < 0.01
    assert rel(up[2] / up[2].norm(), x.T @ x / (x.T @ x).norm()) < 1e-5
    assert torch.equal(down[2], torch.eye(112) * down[2][0, 0])
    assert down[2][0, 0] > 0
    assert "few calibration tokens" in note


def test_bad_hessians_are_reported_and_the_work_goes_on(qkit, tmp_path, text):
    model = tiny_model("llama")
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight.zero_()
        model.model.layers[1].post_attention_layernorm.weight.fill_(1e25)
    model.save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    report = qkit(
        "quantize", tmp_path / "source", "-o", tmp_path / "out", "--calibration", text, "--effort", "fast"
    ).out
    assert "0.self_attn.v_proj and 1 more: the Hessian is zero; quantized without it" in report
    assert "1.mlp.down_proj and 1 more: the Hessian is not finite; quantized without it" in report
    layer = qkit_modules.load(tmp_path / "out").model.layers[1].mlp.up_proj
    assert rel(layer.dequantize(), model.model.layers[1].mlp.up_proj.weight) < 0.15


def test_a_failing_batch_raises_and_leaves_no_thread():
    model, threads = tiny_model("llama"), threading.active_count()
    with pytest.raises(IndexError):
        list(blocks_in_turn(model, model.model.layers, map(Feed, torch.tensor([[[1, 2]], [[1, 999]]]))))
    assert threading.active_count() == threads
    assert not model.model.layers[0]._forward_hooks


@pytest.mark.parametrize(("count", "budget", "context"), [(256, 4096, 96), (5000, 300, 4096), (90000, 32768, 4096)])
def test_held_out_text_is_never_calibrated_on(count, budget, context):
    tokens = calibration.from_text(torch.arange(count), tiny_tokenizer(), budget, context)
    assert tokens.used.max() < tokens.held_out.min()
    assert tokens.used.unique().numel() == tokens.used.numel() >= min(budget, count // 2)
    assert max(tokens.used.shape[1], tokens.held_out.shape[1]) <= context


def test_sampled_text_follows_the_model_and_the_seed():
    model = tiny_model("llama")
    model.generation_config.repetition_penalty = 100.0  # a model's own settings must not bend its distribution
    first, again, other = (calibration.from_model(model, tiny_tokenizer(), 4096, 96, s, silent) for s in (1, 1, 2))
    assert torch.equal(first.used, again.used)
    assert not torch.equal(first.used, other.used)
    with torch.no_grad():
        logs = model(first.used).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -logs.gather(2, first.used[:, 1:, None]).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert surprise.item() == pytest.approx(entropy.item(), abs=0.04)
