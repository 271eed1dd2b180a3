"""The text files that users bring."""

import json
import random
import tracemalloc

import pytest
from qkit_modules.hf import text as reading
from qkit_modules.hf.text import first_tokens, read_text, spread_tokens
from tiny import TEXT, tiny_tokenizer


@pytest.fixture(scope="module")
def merging():
    """A tokenizer with long tokens, so that a cut in the text changes some."""
    return tiny_tokenizer().train_new_from_iterator([TEXT, "a" * 64], 400, show_progress=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    (tmp_path / "a.jsonl").write_text('{"text": "naïve"}\n\n{"text": "b", "id": 2}\n', encoding, newline=newline)
    assert read_text(tmp_path / "a.txt", 10**12) == TEXT
    assert read_text(tmp_path / "a.jsonl", 10**12) == "naïve\n\nb\n\n"


@pytest.mark.parametrize("name", ["a.json", "a.JSON", "a.ndjson", "a.txt", "train"])
@pytest.mark.parametrize("first", ["short", "long " * 2000])
def test_json_lines_under_any_name(tmp_path, name, first):
    (tmp_path / name).write_text("\n".join(json.dumps({"id": 1, "text": each}) for each in (first, "b\u2028c")))
    assert read_text(tmp_path / name, 10**6) == f"{first}\n\nb\u2028c\n\n"


def test_other_json_is_refused_and_other_braces_are_text(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a"}], indent=1))
    with pytest.raises(ValueError, match=r'line 1 of .* a JSON object with a "text" string'):
        read_text(tmp_path / "a.json", 100)
    (tmp_path / "a.txt").write_text("{ return 0; }\n")
    assert read_text(tmp_path / "a.txt", 100) == "{ return 0; }\n"


@pytest.mark.parametrize("seed", range(10))
def test_the_first_tokens_are_those_of_the_whole_file(tmp_path, merging, seed):
    chance = random.Random(seed)
    text = "".join(chance.choices([*TEXT.split(" "), " ", "a" * 64], k=chance.randint(50, 9000)))
    (tmp_path / "a.txt").write_text(text := text + "a" * 50_000 * (seed % 2), "utf-8")
    whole = merging(text, add_special_tokens=False)["input_ids"]
    for most in 1, chance.randint(2, 500), len(whole) - 1, 10**15:
        assert first_tokens(tmp_path / "a.txt", merging, 1, most).tolist() == whole[:most]


@pytest.mark.parametrize("line", ["some words\n", "no end of line ", '{"text": "some words"}\n'])
def test_a_file_is_read_and_tokenized_only_as_far_as_it_is_used(tmp_path, line, monkeypatch):
    def tokenizer(text, **_):
        lengths.append(len(text))
        return {"input_ids": [0] * (len(text) // 4)}

    monkeypatch.setattr(reading, "_REACH", 1 << 18)
    monkeypatch.setattr(reading, "_SAMPLE", 1 << 14)
    (tmp_path / "a.txt").write_bytes(line.encode() * 10**6 + b"\xff")  # which would be refused, if it were reached
    for read in first_tokens, spread_tokens:
        lengths = []
        tracemalloc.start()
        count = len(read(tmp_path / "a.txt", tokenizer, 2, 1000))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count >= 1000
        assert sum(lengths) <= 1 << 14
        assert peak < 3e6


def test_calibration_text_comes_from_all_over_a_long_file(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_SAMPLE", 1 << 12)
    (tmp_path / "a.txt").write_text("".join(letter * 10_000 for letter in "abcdefgh"))
    tokens = spread_tokens(tmp_path / "a.txt", tokenizer := tiny_tokenizer(), 2, 300)
    assert tokenizer.decode(tokens) == "".join(letter * 512 for letter in "abcdefgh")
