"""LoRA through PEFT's ordinary calls, held to a dense twin that has the decoded weights."""

import copy
import functools
import json

import pytest
import torch
from qkit_modules import Experts, Linear4bit, QkitConfig, QuantizedLinear, load, quantize_model
from qkit_modules.hf.swap import packed_parts
from tiny import rel, tiny_model, with_decoded_weights
from transformers import AutoModelForCausalLM

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

TOKENS = torch.arange(3, 27).view(2, 12)
FORMATS = "trellis", "nf4", "fp4", "mxfp4", "int8"


@functools.cache
def _pair(kind, form, device):
    dense = tiny_model(kind).to(device)
    model = quantize_model(
        copy.deepcopy(dense), QkitConfig(form, effort="fast"), calibration=torch.randint(256, (4, 64))
    )
    return model, with_decoded_weights(dense, model)


@pytest.fixture
def pair(device):
    """A quantized model and its dense twin."""
    return lambda kind="llama", form="nf4": copy.deepcopy(_pair(kind, form, device))


def adapted(model, targets="all-linear", name="default", **options):
    """With random adapters, which depend only on the names of their tensors."""
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=copy.copy(targets), task_type="CAUSAL_LM", **options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    for key, p in model.named_parameters():
        if f".{name}." in key and "lora_" in key:
            generator = torch.Generator().manual_seed(sum(key.encode()))
            p.data.copy_(0.05 * torch.randn(p.shape, generator=generator))
    return model.eval()


def logits(model, **options):
    with torch.no_grad():
        return model(TOKENS.to(model.device), **options).logits


def gradients(model):
    model(tokens := TOKENS.to(model.device), labels=tokens).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_gradients(model, twin, tolerance=1e-3):
    got, want = gradients(model), gradients(twin)
    assert got.keys() == want.keys()
    assert max(rel(got[name], want[name]) for name in want) < tolerance
    return got


def listed(model):
    return {name for group in model.config.quantization_config.groups for name in group["layers"]}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_trains_like_its_twin_and_merges(form, pair, device, tmp_path):
    model, twin = map(adapted, pair("qwen2", form))
    rounds_inputs = form == "int8"
    assert len(assert_same_gradients(model, twin, 0.1 if rounds_inputs else 1e-3)) == 2 * 2 * 7
    with model.disable_adapter():
        assert rel(logits(model), want := logits(twin)) > 0.1

    before, state = logits(model), copy.deepcopy(model.state_dict())
    model.merge_adapter()
    assert rel(logits(model), want) < 1e-4
    model.unmerge_adapter()
    assert torch.equal(logits(model), before)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert rel(logits(load(tmp_path, device)), want) < 1e-4
    assert listed(quantize_model(merged, QkitConfig("nf4")))


@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", None), ("gpt2", ["attn.c_proj"]), ("gpt_oss", None), ("mixtral", ["o_proj"])]
)
def test_a_partial_merge_saves_and_dequantizes(kind, targets, pair, device, tmp_path):
    targets = targets or (["v_proj"] if kind == "gpt_oss" else None)
    model, twin = (adapted(each, targets) for each in pair(kind))
    want, before, names = logits(twin), listed(model), set(model.targeted_module_names)
    merged = model.merge_and_unload()
    assert listed(merged) == packed_parts(merged).keys() == before - names != before
    merged.save_pretrained(tmp_path / "mixed")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "mixed", device_map=device)
    for each in merged, load(tmp_path / "mixed", device), again:
        assert rel(logits(each), want) < 1e-4

    again.dequantize().save_pretrained(tmp_path / "dense")
    assert not packed_parts(again)
    for each in again, load(tmp_path / "dense", device):
        assert rel(logits(each), want) < 1e-4


@pytest.mark.parametrize(
    ("kind", "form"), [("mixtral", "nf4"), ("qwen3_moe", "fp4"), ("gpt_oss", "mxfp4"), ("gpt_oss", "trellis")]
)
def test_gradients_pass_through_experts_to_routers_and_earlier_layers(kind, form, pair):
    router = "router" if kind == "gpt_oss" else "gate"
    model, twin = (adapted(each, ["q_proj", "v_proj"], modules_to_save=[router]) for each in pair(kind, form))
    assert isinstance(model.get_base_model().model.layers[0].mlp.experts, Experts)
    got = assert_same_gradients(model, twin)
    assert len([name for name in got if f"mlp.{router}." in name and name.endswith("weight")]) == 2


def test_a_router_takes_an_adapter(pair):
    assert len(assert_same_gradients(*(adapted(each, ["q_proj", "gate"]) for each in pair("qwen3_moe")))) == 8


def test_all_linear_takes_shared_experts_and_opens_again(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.tuners_utils.MIN_TARGET_MODULES_FOR_OPTIMIZATION", 2)  # as in a deeper model
    base, twin = pair("deepseek_v3")
    names = {name for name, module in base.named_modules() if isinstance(module, QuantizedLinear)}
    model = adapted(adapted(base), name="second")
    assert "model.layers.1.mlp.shared_experts.up_proj" in names
    assert all(base.get_submodule(name).lora_A.keys() == {"default", "second"} for name in names)
    model.save_pretrained(tmp_path)
    for fresh in pair("deepseek_v3")[0], twin:
        assert rel(logits(peft.PeftModel.from_pretrained(fresh, tmp_path)), logits(model)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "form"), [*(("qwen2", form) for form in FORMATS), *(("gpt_oss", form) for form in FORMATS[:4])]
)
def test_the_backward_pass_keeps_no_dense_weight(kind, form, pair, device):
    def kept(model):
        """The bytes of the largest float tensor saved for one token, but for those of the dense head."""
        head, sizes = model.lm_head.weight.data_ptr(), []

        def pack(tensor):
            if tensor.is_floating_point() and tensor.data_ptr() != head:
                sizes.append(tensor.untyped_storage().nbytes())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(TOKENS[:1, :1].to(device)).logits.sum().backward()
        return max(sizes)

    model, twin = (adapted(each, ["q_proj", "v_proj", "o_proj"]) for each in pair(kind, form))
    assert kept(model) < 64 * 64 * 4 <= kept(twin)


def test_several_adapters_with_biases_dropout_and_mixed_batches(pair):
    def build(base):
        model = adapted(base, ["q_proj", "v_proj"], lora_bias=True, lora_dropout=0.5)
        return adapted(model, ["q_proj", "up_proj"], "other", use_rslora=True)

    model, twin = map(build, pair("qwen2"))
    for each in model, twin:
        each.add_weighted_adapter(["other"], [0.5], "scaled", combination_type="cat")
    names = {"adapter_names": ["scaled", "__base__"]}
    assert rel(logits(model.eval(), **names), logits(twin.eval(), **names)) < 1e-4
    for each in model, twin:
        each.base_model.set_adapter(["default", "other"])
    assert rel(logits(model), want := logits(twin)) < 1e-4
    model.merge_adapter(["other"])
    with pytest.warns(UserWarning, match="(?i)already"):
        assert rel(logits(model.merge_and_unload()), want) < 1e-4

    model, twin = (adapted(each, lora_dropout=0.5).train() for each in pair("qwen2"))
    dropped = [(torch.manual_seed(0), logits(each))[1] for each in (model, twin)]
    assert rel(*dropped) < 1e-4 < rel(dropped[0], logits(model.eval()))


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast, pair, device):
    base, twin = pair()
    model, twin = adapted(base if autocast else base.to(torch.bfloat16)), adapted(twin)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = model(tokens := TOKENS.to(device), labels=tokens).loss
    loss.backward()
    got, want = [p.grad.flatten() for p in model.parameters() if p.requires_grad], gradients(twin).values()
    assert {grad.dtype for grad in got} == {torch.float32}
    assert rel(torch.cat(got), torch.cat([grad.flatten() for grad in want])) < 0.05
    merged = model.to(torch.bfloat16).merge_and_unload()
    assert {p.dtype for p in merged.parameters()} == {torch.bfloat16}
    assert rel(logits(merged), logits(twin)) < 0.05


def test_a_plain_module_with_any_shape_of_input_and_with_hooks(device):
    layer = Linear4bit(64, 32, device=device)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(torch.nn.Sequential(layer), config)
    down, up = (getattr(model.get_base_model()[0], name)["default"] for name in ("lora_A", "lora_B"))
    wide = torch.randn(3, 2, 128, device=device)
    for x in wide[..., ::2], wide[0, 0, :64], wide[:0, :, :64], wide[0, :, :64]:
        torch.testing.assert_close(model(x), layer(x) + 3 * up(down(x)), rtol=1e-4, atol=1e-5)
    up.register_forward_hook(lambda module, args, y: 0 * y)
    assert torch.equal(model(x), layer(x))
    assert type(model.merge_and_unload()[0]) is torch.nn.Linear


def test_preparing_freezes_and_checkpoints_without_widening(pair):
    base, twin = pair("qwen2", "trellis")
    assert peft.prepare_model_for_kbit_training(pair()[0].to(torch.bfloat16)).dtype == torch.bfloat16
    model = adapted(peft.prepare_model_for_kbit_training(base)).train()
    calls = []
    base.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(0))
    assert_same_gradients(model, adapted(twin))
    assert len(calls) == 2


def test_eva_starts_as_on_the_twin(pair, device):
    def started(base):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, init_lora_weights="eva", eva_config=peft.EvaConfig(rho=1.0, tau=0.5))
        model = peft.get_peft_model(base, config)
        peft.initialize_lora_eva_weights(model, [{"input_ids": TOKENS.to(device)}] * 3, show_progress_bar=False)
        return base.model.layers[1].self_attn.q_proj.lora_A["default"].weight.abs()

    assert rel(*map(started, pair())) < 1e-2


def test_unloading_or_a_broken_adapter_leaves_the_layers_packed(pair):
    base = pair()[0]
    before, names, model = logits(base), listed(base), adapted(base)
    base.model.layers[0].self_attn.q_proj.lora_B["default"].weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="merged weights must be finite"):
        model.merge_adapter(safe_merge=True)
    with pytest.raises(ValueError, match="must have no adapter"):
        base.dequantize()
    assert torch.equal(logits(model.unload()), before)
    assert listed(base) == packed_parts(base).keys() == names


def test_what_packed_layers_cannot_do_is_refused_and_changes_nothing(pair):
    base = pair("deepseek_v3")[0]
    before = repr(base)

    def lora(**options):
        return peft.LoraConfig(**{"target_modules": ["embed_tokens", "o_proj"]} | options)

    for message, config in [
        ("use_dora must be left out", lora(use_dora=True)),
        *(("init_lora_weights must be", lora(init_lora_weights=each)) for each in ("pissa", "olora", "orthogonal")),
        (
            "init_lora_weights must be",
            lora(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights="pissa"),
        ),
        (r"must not reach .*q_a_proj\.weight", lora(target_parameters=["q_a_proj.weight"])),
        ("holds quantized experts", lora(target_modules=["experts"])),
        ("modules_to_save must name dense modules, got 'mlp'", lora(modules_to_save=["mlp"])),
        ("got IA3Config", peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[])),
        ("got AdaLoraConfig", peft.AdaLoraConfig(target_modules=["o_proj"], total_step=9)),
        ("got LoHaConfig", peft.LoHaConfig(target_modules="all-linear")),
    ]:
        with pytest.raises(ValueError, match=message):
            peft.get_peft_model(base, config)
        assert repr(base) == before


def test_tuners_that_touch_no_packed_layer_work(pair):
    for config in (
        peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.LNTuningConfig(task_type="CAUSAL_LM"),
    ):
        assert_same_gradients(
            *((torch.manual_seed(0), peft.get_peft_model(each, copy.copy(config)))[1] for each in pair())
        )


@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_pefts_totals_are_the_dense_models(kind, pair):
    model, twin = (adapted(each, ["q_proj"]) for each in pair(kind))
    assert model.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
