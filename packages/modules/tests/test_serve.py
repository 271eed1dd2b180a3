"""`qkit serve`, through OpenAI's own client, and `qkit chat`."""

import base64
import contextlib
import io
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import pytest
import torch
import transformers
from qkit_modules import QkitConfig, quantize_model
from qkit_modules.cli.terminal import printable
from qkit_modules.serving.scheduler import Scheduler, Update
from tiny import save_tiny, tiny_model, tiny_tokenizer

openai = pytest.importorskip("openai")
from qkit_modules.serving.answers import Choice  # noqa: E402
from qkit_modules.serving.app import MOST_BYTES, Server, make_app  # noqa: E402
from qkit_modules.serving.prompts import Reader  # noqa: E402
from qkit_modules.serving.requests import ChatRequest  # noqa: E402

TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}{% endfor %}:"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
WORDS = tiny_tokenizer()
WORDS.chat_template = TEMPLATE


@contextlib.contextmanager
def serving(model, words=WORDS, processor=None, ends=frozenset([257]), **limits):
    scheduler = Scheduler(model, set(ends), **{"slots": 3, "queue": 8} | limits)
    server = Server(make_app(scheduler, Reader(scheduler, words, processor), ["tiny"], "key"), scheduler)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.serve_on, args=[listener])).start()
        try:
            with openai.OpenAI(base_url=url, api_key="key", max_retries=0) as client:
                client.scheduler = scheduler
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def model(device):
    return tiny_model("llama").to(device)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def ask(client, **options):
    return client.chat.completions.create(**{"model": "tiny", "messages": HELLO, "max_tokens": 12} | options)


def fetch(client, path, body=None, **headers):
    url = str(client.base_url).removesuffix("/v1/") + path
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, body, {"Authorization": "Bearer key"} | headers)
        ) as got:
            return got.status, got.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)["error"]["message"]


def greedy(model, text, count=12):
    prompt = WORDS(text, return_tensors="pt")["input_ids"].to(model.device)
    return model.generate(prompt, max_new_tokens=count, do_sample=False)[0, prompt.shape[1] :].tolist()


def test_both_routes_give_the_models_answer(client, model):
    want = WORDS.decode(greedy(model, "<s>uHello:"), skip_special_tokens=True)
    got = ask(client, temperature=0, user="me", metadata={"a": "b"}, tool_choice="auto", stop=None)
    assert (got.choices[0].message.content, got.choices[0].finish_reason) == (want, "length")
    assert (got.usage.prompt_tokens, got.usage.completion_tokens, got.usage.total_tokens) == (8, 12, 20)
    again = ask(client, temperature=0, max_tokens=None, max_completion_tokens=12)
    assert (again.choices[0].message.content, again.usage.prompt_tokens_details.cached_tokens) == (want, 7)
    for prompt in ("<s>uHello:", WORDS("<s>uHello:")["input_ids"], ["other", "<s>uHello:"]):
        assert (
            client.completions.create(model="tiny", prompt=prompt, max_tokens=12, temperature=0).choices[-1].text
            == want
        )
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_a_stream_is_the_same_answer_and_a_stop_cuts_it(client):
    options = {"seed": 1, "n": 2, "max_tokens": 40, "logit_bias": {"257": -100}}
    whole = [choice.message.content for choice in ask(client, **options).choices]
    assert whole[0] != whole[1]
    *chunks, last = ask(client, **options, stream=True, stream_options={"include_usage": True})
    pieces = [[c.choices[0] for c in chunks if c.choices[0].index == index] for index in range(2)]
    assert ["".join(each.delta.content or "" for each in own) for own in pieces] == whole
    assert [(own[0].delta.role, own[-1].finish_reason) for own in pieces] == [("assistant", "length")] * 2
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 8, 80)
    stop = re.search("[!-~]{2}", whole[0][3:])[0]
    cut = ask(client, **options | {"n": 1}, stop=stop)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == (whole[0].partition(stop)[0], "stop")
    assert cut.usage.completion_tokens < 40
    ended = ask(client, logit_bias={"257": 100})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")


def test_logprobs_are_the_models_own(client, model):
    with torch.no_grad():
        logits = model(WORDS("<s>uHello:", return_tensors="pt")["input_ids"].to(model.device)).logits[0, -1]
    want, letter = logits.log_softmax(0), WORDS("a")["input_ids"][0]
    options = {"temperature": 0.5, "logit_bias": {str(letter): 100}, "max_tokens": 2}
    first, _ = ask(client, logprobs=True, top_logprobs=3, **options).choices[0].logprobs.content
    assert (first.token, first.bytes, first.logprob) == ("a", [97], pytest.approx(want[letter].item(), abs=2e-3))
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(want.topk(3).values.tolist(), abs=2e-3)
    old = client.completions.create(model="tiny", prompt="<s>uHello:", logprobs=3, **options).choices[0].logprobs
    assert (old.tokens, old.text_offset, len(old.top_logprobs[0])) == (["a", "a"], [0, 1], 3)
    assert old.token_logprobs[0] == pytest.approx(first.logprob, abs=2e-3)


def test_a_packed_head_knows_its_tokens(device):
    with serving(quantize_model(tiny_model("qwen2").to(device), QkitConfig("nf4", include=["lm_head"]))) as client:
        assert client.completions.create(model="tiny", prompt=[257], max_tokens=1).usage.total_tokens == 2
        with pytest.raises(openai.BadRequestError, match="from 0 to 257, got 258"):
            client.completions.create(model="tiny", prompt=[258])


def test_a_schema_is_followed(client):
    fields = {"ok": {"type": "boolean"}, "size": {"enum": ["S", "XL"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    choices = ask(client, response_format=wanted, max_tokens=60, n=8, seed=0).choices
    answers = {tuple(json.loads(each.message.content).items()) for each in choices}
    assert len(answers) > 1
    assert answers <= {(("ok", ok), ("size", size)) for ok in (True, False) for size in ("S", "XL")}
    assert {each.finish_reason for each in choices} == {"stop"}


def picture_message(url):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]}
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": -1},
        {"top_p": "high"},
        {"n": 0},
        {"typical_p": 0.5},
        {"max_tokens": 89},
        {"max_completion_tokens": 3},
        {"messages": []},
        {"messages": [{"role": "user", "content": "long " * 30}]},
        {"messages": [{"role": "user", "content": "long " * 3000}]},
        {"messages": [{"role": "user", "content": [{"type": "file", "path": "picture.png"}]}]},
        {"messages": picture_message("data:image/png;base64,")},
        {"logit_bias": {"258": 1}},
        {"top_logprobs": 2},
        {"tools": TOOLS},
        {"tool_choice": "required"},
        {"reasoning_effort": "low"},
        {"chat_template_kwargs": {"chat_template": "mine"}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_honoured_is_refused_by_name(client, change):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, extra_body=change)
    assert (caught.value.param, caught.value.type) == (*change, "invalid_request_error")


def test_keys_limits_and_metrics(client):
    assert fetch(client, "/health", Authorization="")[0] == 200
    for path, body in (("/metrics", None), ("/v1/models", None), ("/v1/completions", b"{}")):
        assert fetch(client, path, body, Authorization="Bearer other")[0] == 401
    assert fetch(client, "/v1/other") == (404, "Not Found")
    for body in (b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": [258]}', b'{"prompt": ""}', b"[" * 9999):
        assert fetch(client, "/v1/completions", body)[0] == 400
    assert fetch(client, "/v1/completions", b"{}", **{"Content-Length": str(MOST_BYTES + 1)})[0] == 413
    with pytest.raises(openai.NotFoundError, match="must be 'tiny', got 'other'"):
        ask(client, model="other")
    with pytest.raises(openai.RateLimitError, match="3 answers may run, and 8 more wait"):
        ask(client, n=12)
    assert 'qkit_requests_total{status="429"} 1.0' in fetch(client, "/metrics")[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_slot(stream, device):
    endless = tiny_model("llama", max_position_embeddings=1 << 18).to(device)
    with serving(endless, ends=(), slots=1, queue=1, context=1 << 18) as client:
        with (
            contextlib.suppress(openai.APITimeoutError),
            ask(client, max_tokens=None, stream=stream, timeout=0.5) as chunks,
        ):
            next(chunks)
        assert ask(client, timeout=60).usage.completion_tokens == 12


@pytest.mark.parametrize("stride", [1, 7, 1000])
@pytest.mark.parametrize(
    ("reply", "want", "finish"),
    [
        ("<think>Hm.</think>\n\nYes <b>", {"reasoning_content": "Hm.", "content": "Yes <b>"}, "stop"),
        ('Wait.\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>', {"content": "Wait."}, "tool_calls"),
        ("Wait.<tool_call>{oops</tool_call> on", {"content": "Wait.<tool_call>{oops</tool_call> on"}, "stop"),
        ('<tool_call>{"name"', {"content": '<tool_call>{"name"'}, "stop"),
    ],
)
def test_reasoning_and_tool_calls_are_sorted_out(reply, want, finish, stride):
    with contextlib.closing(Scheduler(tiny_model("qwen3"), {257}, 1)) as scheduler:
        reader = Reader(scheduler, WORDS)
    choice = Choice(reader, 0, reader.chat(ChatRequest(messages=HELLO, tools=TOOLS)), [], True)
    tokens = [*WORDS(reply)["input_ids"], 257]
    for at in range(0, len(tokens), stride):
        choice.add(Update(tokens[at : at + stride], [], "stop" if at + stride >= len(tokens) else None))
    message = dict(choice.whole()["message"])
    calls = [call["function"] for call in message.pop("tool_calls", ())]
    assert (message, choice.finish) == ({"role": "assistant"} | want, finish)
    assert calls == [{"name": "add", "arguments": '{"a": 1}'}] * (finish == "tool_calls")
    assert reader.chat(ChatRequest(messages=[*HELLO, choice.whole()["message"]])).tokens  # a client sends it back


def test_pictures_come_only_as_data(device, tmp_path):
    image, words = pytest.importorskip("PIL.Image"), tiny_tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    model = tiny_model("llava", vocab_size=259).to(device)
    model.config.image_token_id = 258
    template = "{% for p in messages[0].content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}:"
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    processor = transformers.LlavaProcessor(pictures, words, 14, "default", template, num_additional_image_tokens=1)
    with serving(model, words, processor, ends=()) as client:
        for colour in ("red", "blue"):
            (picture := image.new("RGB", (40, 30), colour)).save(path := tmp_path / "picture.png")
            options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
            want = model.generate(**processor(picture, "<image>?:", return_tensors="pt").to(device), **options).logits
            url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
            got = ask(client, messages=picture_message(url), temperature=0, max_tokens=4, logprobs=True).choices[0]
            likeliest = torch.cat(want).log_softmax(1).amax(1).tolist()
            assert [each.logprob for each in got.logprobs.content] == pytest.approx(likeliest, abs=2e-3)
        for url in (str(path), path.as_uri(), f"{client.base_url}models", "data:image/png;base64,AAAA"):
            with pytest.raises(openai.BadRequestError, match="image_url must be a data URL"):
                ask(client, messages=picture_message(url))


def test_the_command_serves_until_it_is_terminated(tmp_path, device, monkeypatch):
    monkeypatch.setenv("QKIT_API_KEY", "key")
    folder = save_tiny("llama", tmp_path / "tiny", template=TEMPLATE)
    command = sys.executable, "-m", "qkit_modules", "serve", folder, "--port=0", "--device", device
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+/v1", line)))
            with openai.OpenAI(base_url=url, api_key="key") as client:
                assert fetch(client, "/v1/models", Authorization="")[0] == 401
                chunks = ask(client, max_tokens=80, logit_bias={"257": -100}, stream=True)
                process.send_signal(signal.SIGTERM)
                assert [*chunks][-1].choices[0].finish_reason == "length"
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_a_taken_port_is_refused_at_once(qkit):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="cannot listen on host"):
        qkit("serve", "no-such-model", "--port", taken.getsockname()[1])


def test_chat_keeps_clears_and_trims_a_conversation(qkit, llama, tmp_path, monkeypatch):
    folder, prompts, submit = save_tiny("llama", tmp_path, torch.float32, TEMPLATE), [], Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda s, a: (prompts.append(WORDS.decode(a[0].prompt)), submit(s, a)))
    lines = "Hi", "", "More", "/clear", "x" * 99, "Hi", "y" * 84, "/exit", "Never"
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    printed = qkit("chat", folder, "--system", "Be", "--max-new-tokens", 3)
    said = WORDS.decode(greedy(tiny_model("llama"), "<s>sBe<s>uHi:", 3), skip_special_tokens=True)
    assert prompts == [f"<s>sBe<s>u{rest}:" for rest in ("Hi", f"Hi<s>a{said}<s>uMore", "Hi", "y" * 84)]
    assert printed.out.startswith(f"{printable(said)}\n")
    assert "needs 106 tokens, and the context has 96" in printed.err
    with pytest.raises(SystemExit, match="chat needs a model with a chat template"):
        qkit("chat", llama)


def test_ctrl_c_stops_an_answer_and_not_the_chat(qkit, tmp_path, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    folder, shown = save_tiny("llama", tmp_path, template=TEMPLATE), []

    def interrupt(text):
        shown.append(text)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("qkit_modules.cli.serve.show", interrupt)
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo\n"))
    assert (qkit("chat", folder).out, len(shown)) == ("\n\n", 2)
