"""`qkit serve` under a thousand mixed requests. `nox -s soak` runs it."""

import contextlib
import itertools
import random
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tiny import TEXT, save_tiny

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}<s>{{ m.content }}{% endfor %}:"
MALFORMED = {"temperature": -1}, {"max_tokens": 10**6}, {"logit_bias": {"999": 1}}, {"unknown": 1}, {"messages": 3}


def ask(client, number):
    """Returns the tokens of a greedy answer, each with its two likeliest log-probabilities."""
    chance = random.Random(number)
    start, kind = chance.randrange(20) * 50, number % 10
    options = {"model": "tiny", "max_tokens": chance.randint(1, 40), "logit_bias": {"257": -100}}
    options["messages"] = [{"role": "user", "content": TEXT[start : start + chance.randint(1, 150)]}]
    create = client.chat.completions.create
    if kind == 0:
        with pytest.raises(openai.BadRequestError):
            create(**options, extra_body=chance.choice(MALFORMED))
    elif kind == 1:
        with create(**options | {"max_tokens": 300}, stream=True) as chunks:
            assert len([*itertools.islice(chunks, 1)]) == 1
    elif kind < 4:
        *_, last = create(**options, n=kind - 1, top_p=0.9, stream=True, stream_options={"include_usage": True})
        assert last.usage.completion_tokens == (kind - 1) * options["max_tokens"]
    else:
        found = create(**options, temperature=0, logprobs=True, top_logprobs=2).choices[0].logprobs.content
        assert len(found) == options["max_tokens"]
        return [(each.bytes, *(top.logprob for top in each.top_logprobs)) for each in found]
    return None


def test_no_answer_is_lost_or_changed_and_no_memory_leaks(qkit, tmp_path):
    source = save_tiny("llama", tmp_path / "source", template=TEMPLATE, max_position_embeddings=512)
    qkit("quantize", source, "-o", tmp_path / "tiny", "--format", "nf4")
    command = sys.executable, "-m", "qkit_modules", "serve", tmp_path / "tiny", "--port=0", "--slots=16", "--device=cpu"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, contextlib.ExitStack() as cleanup:
        cleanup.callback(process.kill)
        url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
        client, sizes = cleanup.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)), []
        for first in 2000, 1000, 0:  # the first thousand fill the allocators' pools
            with ThreadPoolExecutor(32) as clients:
                answers = [*clients.map(ask, itertools.repeat(client), range(first, first + 1000))]
            sizes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
        print("resident MB after each thousand:", sizes)
        assert sizes[2] - sizes[1] < 3
        for number, together in enumerate(answers):
            for ours, alone in zip(together, ask(client, number), strict=True) if together else ():
                assert ours[1:] == pytest.approx(alone[1:], abs=2e-3)
                if ours[0] != alone[0]:
                    assert alone[1] - alone[2] < 4e-3
                    break
        time.sleep(0.5)
        with urllib.request.urlopen(f"{url}/metrics") as response:
            assert {"qkit_running 0.0", "qkit_waiting 0.0"} <= set(response.read().decode().splitlines())
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")
