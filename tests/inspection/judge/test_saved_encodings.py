"""Saved traffic reads the same however a shell or an editor has encoded it."""

import json

import pytest

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.inspection.judge.saved import read_saved

ANSWER = "Hé\xa0日本 🙂 \nnext line"
WIDE = ["utf-16-le", "utf-16-be"]
ENCODINGS = [
    *(("", encoding) for encoding in ["utf-8", *WIDE]),
    *(("\ufeff", encoding) for encoding in ["utf-8", *WIDE, "utf-32-le", "utf-32-be"]),
]


def content_of(data):
    (saved,) = read_saved(data, "file")
    return json.loads(saved.body)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("bom", "encoding"), ENCODINGS)
def test_the_encoding_and_the_line_ends_change_no_text(bom, encoding, newline):
    document = json.dumps({"content": ANSWER}, indent=2, ensure_ascii=False)
    for text in (document, ANSWER):
        assert content_of((bom + text.replace("\n", newline)).encode(encoding)) == ANSWER


@pytest.mark.parametrize("text", ["a", "é", "a一"])
@pytest.mark.parametrize(("bom", "encoding"), ENCODINGS)
def test_the_shortest_texts_are_read(bom, encoding, text):
    assert content_of((bom + text).encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("one\ntwé".encode("cp1252"), "file:2: not UTF-8 or UTF-16 text"),
        (b"one\ntwo\nth\0ree", "file:3: binary data, not text"),
    ],
)
def test_other_bytes_are_refused_with_their_line(data, said):
    with pytest.raises(UserError, match=said):
        content_of(data)
