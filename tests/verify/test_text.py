import json
import os

import pytest

from fusewright.errors import ConfigError
from fusewright.files import SIZE_LIMITS
from fusewright.verify import read_passages, token_windows
from tests.support.words import word_tokenizer

LINES = ["Ein Bär\u2028und ein Hund", "    今天天气很好", "مرحبا"]
RECORDS = [
    {"id": "a", "text": LINES[0]},
    {"question": LINES[1], "n": 3},
    {"messages": [{"role": "user", "content": LINES[2]}]},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", " \r\n\r\n \r\n"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    records = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
    for name, lines in (("plain.txt", LINES), ("records.JSONL", records)):
        (tmp_path / name).write_bytes((ending + ending.join(lines)).encode(encoding))
        assert read_passages(tmp_path / name) == "\n".join(LINES)


def test_an_array_of_records_with_decomposed_accents(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(RECORDS, indent=2).replace("\\u00e4", "a\\u0308"))
    assert read_passages(tmp_path / "a.json") == "\n".join(LINES)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"fine"\n\n{"text": ', "line 3, is not one JSON record"),
        ("a.jsonl", '{"ids": [1, 2]}', "line 1, holds no string"),
        ("a.txt", " \n", "holds no text"),
        ("a.txt", "PK\3\4\0\0", "is no text"),
    ],
)
def test_bad_texts(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=message):
        read_passages(tmp_path / name)


def test_a_text_past_its_limit_is_refused(tmp_path):
    (path := tmp_path / "huge.txt").touch()
    os.truncate(path, SIZE_LIMITS["text"] + 1)
    with pytest.raises(ConfigError, match="larger than 16 MiB"):
        read_passages(path)


def test_windows_share_the_text_evenly():
    ids = [index % 96 for index in range(250)]
    text = " ".join(f"w{index}" for index in ids)
    assert token_windows(word_tokenizer(), text).tolist() == [ids[:125], ids[125:]]
    assert token_windows(word_tokenizer(), text, 40).tolist() == [ids[:40]]
    with pytest.raises(ConfigError, match="has 2 tokens"):
        token_windows(word_tokenizer(), "w1 w2")
