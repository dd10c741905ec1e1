import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_watchdog.api import inspect_response
from sglang_watchdog.common.errors import UserError
from sglang_watchdog.inspection.judge.saved import read_saved
from support.clients import WITH_TOOLS, block, dsml
from support.judging import chat_body, chat_stream
from support.product import cli
from support.shared import shared

LEAK = "Hé " + block(dsml("read", path="a"))
FORMS = {
    "json": json.dumps(json.loads(chat_body(LEAK)), indent=2, ensure_ascii=False),
    "events": chat_stream(LEAK).decode(),
    "events after headers": "HTTP/1.1 200 OK\nContent-Type: text/event-stream\n\n"
    + chat_stream(LEAK).decode(),
    "chunks as jsonl": chat_stream(LEAK).decode().replace("data: [DONE]", "").replace("data: ", ""),
    "with its request": json.dumps(
        {"request": WITH_TOOLS, "response": json.loads(chat_body(LEAK))}
    ),
    "pasted": f"# saved by hand\n```json\n{chat_body(LEAK).decode()}\n```\n",
    "text": LEAK,
}
SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form, saved):
    judgement = inspect_response(SAVED[saved](FORMS[form]))
    assert (judgement.verdict, judgement.choices[0].output.content.strip()) == ("leak", LEAK)


@pytest.mark.parametrize("api", ["chat", "completions", "generate", "responses", "messages"])
@pytest.mark.parametrize("suffix", ["json", "sse"])
def test_the_format_of_real_replies_is_recognised(api, suffix):
    (saved,) = read_saved(shared(f"captures/healthy/{api}.{suffix}").read_bytes(), "file")
    assert (saved.api, saved.streamed) == (api, suffix == "sse")


def test_a_bad_line_is_named_and_loses_no_other(tmp_path):
    path = tmp_path / "traffic.jsonl"
    path.write_bytes(
        b"\n".join([chat_body("Fine."), chat_body("x")[:-9], chat_body(LEAK), b'{"other": 1}'])
    )
    done = cli("inspect", path, "--json")
    found = json.loads(done.stdout)
    assert [(each["line"], each["verdict"]) for each in found["responses"]] == [
        (1, "clean"),
        (3, "leak"),
    ]
    assert [error.split(":")[1] for error in found["errors"]] == ["2", "4"] and done.returncode == 2


def test_stdin_the_marked_excerpt_and_the_exit_status():
    assert cli("inspect", input=chat_stream("Fine.").decode() * 2).stdout.count("clean") == 2
    done = cli("inspect", input="\x1b[2J[red]" + LEAK)
    assert (
        done.returncode == 1
        and "[red]Hé ▶<｜DSML｜tool_calls>" in done.stdout
        and "\x1b" not in done.stdout
    )


def test_an_ascii_terminal_gets_escapes():
    done = cli("inspect", input=chat_body(LEAK).decode(), env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 1 and "\\uff5cDSML" in done.stdout


@given(
    start=st.sampled_from([b"", b'{"', b"data: {", b"[{", b"\xff\xfe"]), data=st.binary(max_size=40)
)
def test_nonsense_gets_a_message_with_a_line(start, data):
    try:
        found = list(read_saved(start + data, "file"))
    except UserError as error:
        found = [error]
    assert all(str(each).split(":")[1].isdigit() for each in found if isinstance(each, UserError))
