"""Fine-tunes a real model from the Hugging Face Hub. Takes a quarter of an hour on one core."""

from pydoc_data.topics import topics

import pytest
import torch
from helpers import DEVICE
from qkit_blockwise.optim import AdamW8bit

MODEL, STEPS, WINDOW, HELD_OUT = "distilbert/distilgpt2", 200, 96, 24


@pytest.mark.slow
def test_8bit_adamw_ends_within_one_percent_of_torch():
    transformers = pytest.importorskip("transformers")
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())  # Python's own help pages
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    windows = tokens.unfold(0, WINDOW, WINDOW)
    windows = windows[torch.randperm(len(windows))][: STEPS + HELD_OUT, None].to(DEVICE)

    def losses(make):
        """On held-out text, before and after. Dropout is off, so that only the optimizers differ."""
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE).eval()
        optimizer = make(model.parameters(), lr=1e-4)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)

        @torch.no_grad()
        def held_out():
            return sum(model(window, labels=window).loss.item() for window in windows[STEPS:]) / HELD_OUT

        before = held_out()
        for window in windows[:STEPS]:
            model(window, labels=window).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return before, held_out()

    (before, ours), (_, theirs) = losses(AdamW8bit), losses(lambda ps, lr: torch.optim.AdamW(ps, lr, fused=True))
    print(f"held-out loss {before:.4f} at the start, {ours:.4f} with AdamW8bit, {theirs:.4f} with torch's AdamW")
    assert theirs < 0.9 * before
    assert ours == pytest.approx(theirs, rel=0.01)
