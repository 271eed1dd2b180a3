"""Answers that share a batch, their sampling, and their text."""

import contextlib
import queue
import random

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from qkit_modules import QkitConfig, quantize_model
from qkit_modules.generation.streaming import Detokenizer, StopStrings
from qkit_modules.serving import sampling
from qkit_modules.serving.sampling import Sampler, Sampling, choose
from qkit_modules.serving.scheduler import Answer, BusyError, ClosedError, Scheduler
from tiny import tiny_model, tiny_tokenizer

GREEDY = Sampling(temperature=0, logprobs=0)
QUICK = settings(max_examples=60, derandomize=True, deadline=None)
WORDS = tiny_tokenizer()


def started(scheduler, prompt, limit, how=GREEDY, **more):
    updates = queue.SimpleQueue()
    scheduler.submit([answer := Answer(prompt, limit, how, updates.put, **more)])
    return answer, updates


def finished(updates):
    tokens, logs, end = [], [], None
    while end is None:
        new, pairs, end = updates.get(timeout=120)
        tokens, logs = tokens + new, logs + [each[0][1] for each in pairs]
    return tokens, logs, end


def check_answer(model, prompt, updates, limit):
    """Each token is the likeliest but for rounding, and has the probability that a plain forward pass gives it."""
    tokens, logs, end = finished(updates)
    assert (len(tokens), end) == (limit, "length")
    with torch.no_grad():
        want = model(torch.tensor([prompt + tokens], device=model.device)).logits[0, len(prompt) - 1 : -1]
    want = want.log_softmax(-1).cpu()
    torch.testing.assert_close(torch.tensor(logs), want[range(limit), tokens], atol=2e-3, rtol=0)
    torch.testing.assert_close(torch.tensor(logs), want.amax(1), atol=2e-3, rtol=0)
    return tokens


@pytest.mark.parametrize(
    ("kind", "width"), [("llama", 8), ("gemma4_text", 3), ("deepseek_v3", 3), ("qwen3_5_text", 8), ("gpt2", 1)]
)
def test_answers_join_and_leave_a_batch(kind, width, device):
    model, draw = tiny_model(kind).to(device), random.Random(0)
    model = quantize_model(model, QkitConfig("mxfp4", include=["*.experts*"])) if kind == "deepseek_v3" else model
    common = draw.choices(range(256), k=20)
    asked = [(common[: draw.randrange(20)] + draw.choices(range(256), k=3), draw.randint(1, 12)) for _ in range(12)]
    with contextlib.closing(Scheduler(model, set(), max(width, 2), queue=12)) as scheduler:
        assert scheduler.width == width
        if kind.startswith("gemma"):  # a CPU too then pads short prompts, as for a graph
            scheduler.slots.has_graphs = True
        running = [started(scheduler, *each)[1] for each in asked]
        done = [queue.SimpleQueue() for _ in asked]
        for updates, copy in zip(running, done, strict=True):  # the model is the scheduler's until all have ended
            tokens, logs, end = finished(updates)
            copy.put((tokens, [[(0, each)] for each in logs], end))
    for (prompt, limit), updates in zip(asked, done, strict=True):
        check_answer(model, prompt, updates, limit)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_conversation_reuses_its_prefix_beside_another(kind, device):
    model, first = tiny_model(kind).to(device), list(range(30))
    with contextlib.closing(Scheduler(model, set(), 2)) as scheduler:
        said = check_answer(model, first, started(scheduler, first, 5)[1], 5)
        other, updates = started(scheduler, [0, 1, 2, 9, 9], 2)
        check_answer(model, other.prompt, updates, 2)
        assert other.reused == (3 if kind == "llama" else 0)
        second, updates = started(scheduler, [*first, *said, 7, 8], 5)
        check_answer(model, second.prompt, updates, 5)
        assert second.reused == (34 if device == "cpu" else 35)  # a GPU has taken a step ahead


def test_a_failure_or_a_cancellation_harms_no_other_answer(device):
    model = tiny_model("llama").to(device)
    with contextlib.closing(Scheduler(model, set(), 2, queue=2)) as scheduler:
        with scheduler._changed:  # so that none runs before all have come
            good, left = started(scheduler, [1, 2], 30), started(scheduler, [3], 90)
            bad, late = started(scheduler, [4], 5, media={"unknown": torch.zeros(1)}), started(scheduler, [5], 4)
            with pytest.raises(BusyError, match="2 answers may run, and 2 more wait"):
                started(scheduler, [6], 1)
        left[1].get(timeout=120)
        left[0].is_cancelled = True
        assert "unknown" in str(finished(bad[1])[2])
        check_answer(model, [5], late[1], 4)
        check_answer(model, [1, 2], good[1], 30)
        with pytest.raises(ValueError, match="96 at most, got 2 and 95"):
            started(scheduler, [1, 2], 95)
    with pytest.raises(ClosedError):
        started(scheduler, [1], 1)


@QUICK
@given(st.lists(st.tuples(*map(st.sampled_from, ([0.3, 1, 2], [0, 1, 5, 99], [0.1, 0.8, 1], [0, 0.2]))), min_size=1))
def test_each_row_is_filtered_as_transformers_does(rows):
    logits = torch.randn(len(rows), 40, generator=torch.Generator().manual_seed(0)) * 2
    got = sampling._filtered(logits, [Sampling(*row) for row in rows]).softmax(1)
    for (temperature, top_k, top_p, min_p), own, mine in zip(rows, logits, got, strict=True):
        want = transformers.TopKLogitsWarper(top_k or 40)(None, own[None] / temperature)
        want = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, want))
        torch.testing.assert_close(mine, want[0].softmax(0))


def test_tokens_come_as_often_as_they_should_and_a_seed_ignores_its_neighbours(device):
    shares = torch.tensor([0.5, 0.3, 0.15, 0.05], device=device)
    logits = shares.log().expand(4000, -1)
    rows = [Sampler(Sampling(seed=seed), [0], logits) for seed in range(4000)]
    tokens = choose(logits, rows)
    torch.testing.assert_close(tokens.bincount() / 4000, shares, atol=0.03, rtol=0)
    mixed = [Sampler(each, [0], logits) for seed in range(20) for each in (Sampling(seed=seed), GREEDY)]
    assert choose(logits[:40], mixed).view(20, 2).T.tolist() == [tokens[:20].tolist(), [0] * 20]


@pytest.mark.parametrize(
    ("how", "want"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 1.5}, [0, 1, 0, 2, 1]),
        ({"repetition_penalty": 3.0}, [1, 2, 0, 0, 0]),
        ({"logit_bias": {2: 2.5}}, [2] * 5),
    ],
)
def test_penalties(how, want, device):
    logits = torch.tensor([[4.0, 3.0, 2.0]], device=device)
    row = Sampler(Sampling(temperature=0, **how), [0], logits)
    assert [choose(logits, [row]).item() for _ in want] == want


@QUICK
@given(
    st.text("aé 猫🙂", max_size=20), st.lists(st.text("aé猫", min_size=1, max_size=3), max_size=2), st.integers(1, 4)
)
def test_streamed_text_has_whole_characters_and_ends_at_the_first_stop(text, stops, stride):
    tokens, decode, stop = WORDS(text)["input_ids"], Detokenizer(WORDS), StopStrings(stops)
    pieces = [stop(decode(tokens[at : at + stride])) for at in range(0, len(tokens), stride)]
    ends = ((end, s) for end in range(len(text) + 1) for s in sorted(stops, key=len)[::-1] if text[:end].endswith(s))
    end, found = next(ends, (len(text), ""))
    assert "".join([*pieces, stop(decode([], True), True)]) == text[: end - len(found)]
