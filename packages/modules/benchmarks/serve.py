"""`qkit serve` over HTTP, beside `Decoder` on the same batch: Llama-3-8B's shape at 4 bits, with random weights.

Each stream has a prompt of 128 tokens and a greedy answer of 512, and the time is that of the whole exchange. A turn's
time is that to its first token: the first has 2000 tokens, and the second adds an answer and a question of 32 each.
"""

import contextlib
import functools
import json
import socket
import statistics
import subprocess
import sys
import threading
from pathlib import Path

import torch
from qkit_modules import Decoder
from qkit_modules.serving.scheduler import Scheduler
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from ._models import LLAMA_3, packed
from .decode import generate, seconds

NEEDS = ("fastapi", "uvicorn", "llguidance", "prometheus_client")


def numbers_as_words(count):
    core = Tokenizer(models.WordLevel({f"{token},": token for token in range(count)}))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def tokens_of(answer):
    return json.loads(f"[{answer['text'][:-1]}]")


@contextlib.contextmanager
def served(model, slots, context):
    """Gives a function that sends prompts at once."""
    from qkit_modules.serving.app import Server, make_app
    from qkit_modules.serving.prompts import Reader

    scheduler, usual = Scheduler(model, set(), slots, context), sys.getswitchinterval()
    sys.setswitchinterval(2e-4)  # as the command does
    server = Server(make_app(scheduler, Reader(scheduler, numbers_as_words(model.config.vocab_size)), ["a"]), scheduler)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, script = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", Path(__file__).with_name("_clients.py")
        (thread := threading.Thread(target=server.serve_on, args=[listener])).start()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        try:
            with subprocess.Popen([sys.executable, "-I", script, url], **pipes) as clients:

                def ask(prompts, new):
                    requests = [{"prompt": prompt, "max_tokens": new, "temperature": 0} for prompt in prompts]
                    print(json.dumps(requests), file=clients.stdin, flush=True)
                    return json.loads(clients.stdout.readline())

                yield ask
        finally:
            sys.setswitchinterval(usual)
            server.should_exit = True
            thread.join()


def cases(device, quick):
    many, length, new, long, turn = (3, 4, 8, 24, 4) if quick else (32, 128, 512, 2000, 32)
    model = functools.cache(lambda: packed(LLAMA_3, 4, device, quick, 2 if quick else None))

    def prompts(count, size):
        return torch.randint(model().config.vocab_size, (count, size)).tolist()

    @functools.cache
    @torch.no_grad()
    def measured():
        found = {}
        with served(model(), many, long + 4 * turn) as ask:
            for count in 1, many:  # the first round also compiles and captures
                rounds = [ask(prompts(count, length), new) for _ in range(4)]
                found[count] = statistics.median(max(each["last"] for each in answers) for answers in rounds[1:])
            turns = []
            for (text,) in (prompts(1, long) for _ in range(4)):
                (first,) = ask([text], turn)
                (second,) = ask([text := text + tokens_of(first) + prompts(1, turn)[0]], 1)
                turns.append((first["first"], second["first"]))
            found["first"], found["second"] = map(statistics.median, zip(*turns[1:], strict=True))
        # The last answer, which came from a reused prefix, must be the model's likeliest token but for rounding.
        logits = model()(torch.tensor([text], device=device), logits_to_keep=1).logits[0, 0].float()
        found["is right"] = bool(logits.max() - logits[tokens_of(second)[0]] <= 0.2 * logits.std())
        return found

    def alone(count):
        generate(decoder := Decoder(model()), count, length, new)
        return {"seconds": seconds(decoder, count, length, new)}

    def timed(key):
        return {"measure": lambda: {"seconds": measured()[key]}}

    for count in 1, many:
        yield {
            "name": "streams",
            "params": {"clients": count},
            "ours": timed(count),
            "check": lambda _: measured()["is right"],
            "baselines": {"Decoder": {"measure": functools.partial(alone, count)}},
            "items": (count * new, "tokens"),
        }
    yield {
        "name": "second turn",
        "ours": timed("second"),
        "check": lambda _: measured()["is right"],
        "baselines": {"first turn": timed("first")},
    }
