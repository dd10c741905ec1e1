"""A settings file reads the same however an editor has saved it."""

from itertools import product

import pytest

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.service.config.sources import load_config

TEXT = "# Café – “quoted”\nmode: repair\npaging:\n  labels:\n    site: {}\n"
ENCODINGS = {
    "utf-8": str.encode,
    "utf-8 with a bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le with a bom": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "utf-16-be with a bom": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
}
LAYOUTS = {
    "lf": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n"),
    "trailing blanks before crlf": lambda text: text.replace("\n", "\t\r\n"),
    "ctrl-z": lambda text: text + "\x1a",
}


def load(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    return load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("encoding", "layout"),
    [pair for pair in product(ENCODINGS, LAYOUTS) if pair != ("cp1252", "cr")],
)
def test_the_encoding_and_the_white_space_change_no_value(tmp_path, encoding, layout):
    config = load(tmp_path, ENCODINGS[encoding](LAYOUTS[layout](TEXT.format("Zürich – €5"))))
    assert (config.mode, config.paging.labels) == ("repair", {"site": "Zürich – €5"})


def test_a_file_with_the_line_ends_of_the_old_mac_os_has_its_code_page(tmp_path):
    data = LAYOUTS["cr"](TEXT.format("Zürich")).encode("mac-roman")
    assert load(tmp_path, data).paging.labels == {"site": "Zürich"}


@pytest.mark.parametrize("value", ["Ã©", "ÜÖ", "É»", "한국", "a+AGE-b", "~{ab~}"])
def test_valid_utf_8_is_never_taken_for_another_encoding(tmp_path, value):
    config = load(tmp_path, f"# coding: cp1252\nadmin_token: {value}".encode())
    assert config.admin_token.get_secret_value() == value


@pytest.mark.parametrize("value", ["€5", "±", "é", "ÅÄÖ"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_too_short_for_statistics_is_not_misread(tmp_path, encoding, value):
    config = load(tmp_path, ENCODINGS[encoding](f"admin_token: {value}"))
    assert config.admin_token.get_secret_value() == value


@pytest.mark.parametrize(
    "comment", ["é".encode("cp1252"), "メニュー、設定".encode("shift_jis"), "”".encode() + b"\xe9"]
)
def test_a_comment_in_another_encoding_does_no_harm(tmp_path, comment):
    config = load(tmp_path, b"# %b\nhealth:\n\xa0\xa0wedged_after: 33s\n" % comment)
    assert config.health.wedged_after == 33


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_empty_file_gives_the_defaults(tmp_path, caplog, encoding):
    assert load(tmp_path, ENCODINGS[encoding]("")) == load_config(None)
    assert not caplog.records


@pytest.mark.parametrize("data", [bytes(range(256)), "mode: repair".encode("utf-16")[:-1]])
def test_a_binary_or_truncated_file_is_refused(tmp_path, data):
    with pytest.raises(UserError, match="not a YAML text file"):
        load(tmp_path, data)


def test_a_byte_that_cp1252_lacks_changes_no_letter(tmp_path):
    data = b"# \x81\n" + "admin_token: Ångström".encode("cp1252")
    assert load(tmp_path, data).admin_token.get_secret_value() == "Ångström"
