"""A model whose tokenizer is mistral-common's. `nox -s mistral_common` installs that."""

import importlib.resources
import shutil

import pytest
from qkit_modules.generation import sampling
from tiny import tiny_model

pytestmark = pytest.mark.peer


def test_its_files_are_kept_and_its_chat_format_is_used(qkit, tmp_path, monkeypatch):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tiny_model("mistral", vocab_size=131072, bos_token_id=1, eos_token_id=2).save_pretrained(source := tmp_path / "in")
    tekken = shutil.copy(
        importlib.resources.files("mistral_common") / "data/tekken_240911.json", source / "tekken.json"
    )
    qkit("quantize", source, "-o", tmp_path / "out", "--format", "nf4")
    assert (tmp_path / "out/tekken.json").read_bytes() == tekken.read_bytes()

    prompts = []
    monkeypatch.setattr(
        sampling.Decoder, "generate", lambda _, tokens, **__: prompts.append(tokens[0].tolist()) or tokens
    )
    qkit("generate", tmp_path / "out", "Hello")
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hello"}])
    assert prompts == [MistralTokenizer.from_file(tekken).encode_chat_completion(request).tokens]
