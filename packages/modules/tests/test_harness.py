"""`qkit eval --tasks`. `nox -s harness` installs lm-evaluation-harness."""

import json

import pytest
import torch
import yaml
from qkit_modules import load
from tiny import tiny_tokenizer

pytestmark = pytest.mark.peer

QUESTIONS = [{"question": f"{i} and {i * i}?", "choices": ["yes", "now", "red"], "answer": i % 3} for i in range(30)]


def task(folder, name, **settings):
    (data := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    settings |= {"task": name, "dataset_path": "json", "test_split": "test", "doc_to_text": "question"}
    settings["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    return path


@torch.no_grad()
def accuracy(folder, count):
    model, words, right = load(folder), tiny_tokenizer(), 0
    for each in QUESTIONS[:count]:
        tokens = torch.tensor(words([f"{each['question']} {choice}" for choice in each["choices"]])["input_ids"])
        logs = model(tokens).logits[:, -5:-1].log_softmax(-1).gather(2, tokens[:, -4:, None])
        right += logs.sum((1, 2)).argmax().item() == each["answer"]
    return right / count


def test_tasks_are_scored_beside_the_reference(qkit, llama, tmp_path):
    qkit("quantize", llama, "-o", model := tmp_path / "model", "--bits", 1, "--calibration-tokens", 256)
    pick = task(
        tmp_path,
        "pick",
        output_type="multiple_choice",
        doc_to_choice="choices",
        doc_to_target="answer",
        metric_list=[{"metric": "acc"}],
    )
    say = task(
        tmp_path,
        "say",
        output_type="generate_until",
        doc_to_target="question",
        generation_kwargs={"max_gen_toks": 3, "until": ["."]},
        metric_list=[{"metric": "exact_match"}],
    )
    found = json.loads(
        qkit("eval", model, "--reference", llama, "--tasks", f"{pick},{say}", "--limit", 25, "--json").out
    )
    assert found["tasks"]["pick"]["acc"] == pytest.approx(accuracy(model, 25))
    assert found["reference_tasks"]["pick"]["acc"] == pytest.approx(accuracy(llama, 25))
    assert found["tasks"]["say"]["exact_match"] == 0
    assert qkit("eval", model, "--tasks", pick).out.startswith(f"pick: acc {accuracy(model, 30):.4f} ± 0.0")


def test_an_unknown_task_is_refused_by_name(qkit, llama):
    with pytest.raises(SystemExit, match=r"tasks must be ones that lm-eval can load, got 'absent\.yaml'"):
        qkit("eval", llama, "--tasks", "absent.yaml")
