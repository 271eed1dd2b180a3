"""Calibrating and judging on a model's own conversations, and what the card says of the result."""

import itertools
import json
import shutil
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub import ModelCard
from qkit_modules import load
from qkit_modules.evaluation.perplexity import evaluate
from qkit_modules.generation import prompts, samples
from qkit_modules.hf.text import in_template, read_text
from qkit_modules.quantize import job
from qkit_modules.quantize.calibration import tokens as calibration
from tiny import TEMPLATE, TEXT, save_tiny, tiny_model, tiny_tokenizer


def silent(*_):
    pass


@pytest.fixture
def tokenizer():
    (tokenizer := tiny_tokenizer()).chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("chatty"), template=TEMPLATE)


def test_a_sample_holds_its_prompt_and_asks_again_when_an_answer_ends(tokenizer):
    model = tiny_model("llama")
    model.generation_config.eos_token_id = list(range(30))
    tokens, own = samples.sample(model, tokenizer, samples.held_out_chats(tokenizer, 3), 90, 0, silent)
    assert tokenizer.batch_decode(tokens[:, :14]) == [f"<s>{prompt[:12]}:" for prompt in prompts.HELD_OUT[:3]]
    assert own[:, :15].tolist() == [[False] * 14 + [True]] * 3
    ends = own[:, :-1] & ((tokens[:, :-1] < 30) | (tokens[:, :-1] == 257))
    assert ends.any()
    assert torch.equal(ends, own[:, :-1] & ~own[:, 1:])
    assert (tokens[:, 1:][ends] == 256).all()
    assert not set(prompts.HELD_OUT) & set(itertools.islice(prompts.for_calibration(0), 5000))


@pytest.mark.parametrize("budget", [256, 700, 4096])
def test_half_of_a_mixture_is_the_users_text(tokenizer, budget):
    model, tokens = tiny_model("llama"), torch.tensor(tokenizer(TEXT)["input_ids"])
    text = calibration.from_text(tokens, tokenizer, budget, 96)
    mixed = calibration.mixed(text, model, tokenizer, budget, 96, 0, silent)
    theirs, own = mixed.used.chunk(2)
    assert all(row.tolist() in text.used.tolist() for row in theirs)
    assert own[0, 0] == 256
    assert mixed.sampled[0] == own.numel() <= budget // 2 < own.numel() + 96
    assert torch.equal(mixed.held_out, text.held_out)


def test_tuning_is_judged_on_windows_of_every_kind_that_nothing_was_fitted_on():
    fitted, judged = calibration.held_back(torch.arange(32)[:, None])
    assert sorted(torch.cat([fitted, judged])[:, 0].tolist()) == list(range(32))
    assert (judged[:, 0] // 8).tolist() == [0, 1, 2, 3]


def test_a_model_too_large_to_sample_runs_on_the_text_alone(qkit, chatty, text, tmp_path, monkeypatch):
    options = "--calibration", text, "--calibration-tokens", 384, "--effort", "fast", "--include", "0.mlp"
    mixed = qkit("quantize", chatty, "-o", tmp_path / "mixed", *options).out
    assert f"384 tokens, 192 from {text} and 192 sampled from the model, 96 of them in its chat template" in mixed
    assert "tokens of its chat answers, not used for calibration" in mixed
    qkit("quantize", chatty, "-o", tmp_path / "plain", "--no-mix", *options)
    monkeypatch.setattr(job, "fits", lambda size, device: False)
    assert "alone, since the model could not sample" in qkit("quantize", chatty, "-o", tmp_path / "large", *options).out
    large, *others = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("large", "plain", "mixed"))
    assert [large == other for other in others] == [True, False]


def test_json_lines_of_messages_go_through_the_template(tokenizer, tmp_path):
    lines = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}, {"text": "a"}
    (path := tmp_path / "chats.txt").write_text("\n".join(map(json.dumps, lines)))
    assert read_text(path, 100, tokenizer) == "<s>Hi:<s>Yes:a\n\n"
    with pytest.raises(ValueError, match=r"line 1 of .* has messages, so the tokenizer must have a chat template"):
        read_text(path, 100, tiny_tokenizer())
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"refuses the messages in line 1 .*roles must alternate"):
        read_text(path, 100, tokenizer)
    assert not samples.can_chat(tokenizer, 96)


def test_the_percentile_and_the_agreement_are_those_of_the_scored_tokens():
    model, reference = tiny_model("llama"), tiny_model("llama")
    model.model.norm.weight.data += 0.3 * torch.randn(64)
    windows, scored = torch.randint(256, (6, 90)), torch.rand(6, 90) < 0.7
    with torch.no_grad():
        ours, theirs = (each(windows).logits[:, :-1][scored[:, 1:]].log_softmax(-1) for each in (model, reference))
    kl, result = (theirs.exp() * (theirs - ours)).sum(-1), evaluate(model, reference, windows, silent, scored)
    assert result.tokens == len(kl)
    assert (result.kl, result.kl_p99) == pytest.approx(
        (kl.mean().item(), kl.sort().values[-1 - len(kl) // 100].item()), 1e-3
    )
    assert result.top1 == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).float().mean().item())


def test_eval_compares_several_models_and_plots_them(qkit, chatty, llama, text, tmp_path):
    names = [tmp_path / "nf4 $x$ <b>", tmp_path / "int8"]
    for name in names:
        qkit("quantize", chatty, "-o", name, "--format", name.name.split()[0])
    options = "--reference", chatty, "--text", text, "--windows", 2, "--json"
    found = json.loads(qkit("eval", *names, *options, "--plot", tmp_path / "kl.svg").out)
    coarse, fine = (found[str(name)] for name in names)
    assert coarse["bytes"] == (names[0] / "model.safetensors").stat().st_size < fine["bytes"]
    assert coarse["kl"] > 3 * fine["kl"]
    assert coarse["chat"]["kl"] > 3 * fine["chat"]["kl"]
    assert json.loads(qkit("eval", names[1], *options).out) | {"bytes": fine["bytes"]} == fine
    labels = [each.text for each in ElementTree.parse(tmp_path / "kl.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert [labels.count(label) for label in (names[0].name, "int8", "Chat")] == [2, 2, 1]
    assert qkit("eval", names[0], "--reference", chatty).out.startswith("Chat       KL divergence 0.0")
    for arguments, complaint in {
        (chatty,): "give a text to score with --text",
        (llama, "--reference", llama, "--chat"): "--chat needs a tokenizer whose chat template",
        (chatty, "--text", text, "--plot", tmp_path / "a.svg"): "--plot needs --reference",
        (chatty, "--reference", chatty, "--plot", tmp_path / "a.txt"): "plot must be a .svg",
    }.items():
        with pytest.raises(SystemExit, match=complaint):
            qkit("eval", *arguments)


def test_the_card_says_how_the_model_was_made_above_the_sources(qkit, chatty, text, tmp_path):
    source = shutil.copytree(chatty, tmp_path / "my `<script>` model")
    (source / "Readme.md").write_text("---\nlicense: apache-2.0\nlibrary_name: other\n---\n# Tiny\nIt is ours.\n")
    options = "--bits", 3, "--calibration", text, "--calibration-tokens", 256, "--exclude", "*_proj", "--no-mix"
    report = qkit("quantize", source, "-o", tmp_path / "out", *options, "--effort", "fast").out
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {"license": "apache-2.0", "tags": ["qkit"]}
    for part in (
        "- Source: `` my `<script>` model, whose weights have the digest ",
        "--bits 3 --effort fast --calibration text.txt --calibration-tokens 256",
        "--exclude '*_proj' --no-mix`",
        f"{(tmp_path / 'out/model.safetensors').stat().st_size:,} bytes",
        report.partition("KL divergence")[2].split(" on ")[0].strip(),
        "- Licence: `apache-2.0`",
        f"torch {torch.__version__.partition('+')[0]}",
    ):
        assert part in card.text.partition("The source's own card follows.\n\n# Tiny\nIt is ours.")[0]
    assert str(tmp_path) not in card.content
    assert "every byte" in qkit("inspect", tmp_path / "out", "--verify").out
    qkit("export", tmp_path / "out", "-o", tmp_path / "dense", "--dense")
    exported = ModelCard.load(tmp_path / "dense/README.md")
    assert exported.data.license == "apache-2.0"
    assert exported.text.index("qkit export SOURCE -o OUTPUT --dense") < exported.text.index(card.text.strip())
    assert load(tmp_path / "dense").lm_head.weight.is_floating_point()


@pytest.mark.parametrize("start", ["", "\n", "  {% set unused = 1 %}"])
def test_a_template_that_prints_the_date_always_gets_the_same_day(start):
    tokenizer, messages = tiny_tokenizer(), [{"role": "user", "content": "hi"}]
    tokenizer.chat_template = (
        start + "{% if strftime_now is defined %}{{ 'On ' + strftime_now('%B %d, %Y') }}{% endif %}"
        "{{ strftime_now(' (%Y-%m-%d): ') }}{{ messages[0].content }}"
    )
    text = in_template(tokenizer, messages, tokenize=False)
    assert text == "\n" * (start == "\n") + "On June 01, 2025 (2025-06-01): hi"
