"""The ids of a capture, and the schema that indexes them."""

import gzip
import shutil
import sqlite3
from contextlib import closing

import pytest

from sglang_watchdog.common.traffic import Opening, RequestMeta
from sglang_watchdog.incidents.captures import references_of
from sglang_watchdog.store import database, epochs, references, retention
from sglang_watchdog.store.reader import Store
from sglang_watchdog.store.records import Capture, References, ResponseRow
from sglang_watchdog.wire.response_ids import response_ids
from support.releases import RELEASES


def opening(body, *, stream=False, size=1, **headers):
    found = Opening({k.replace("_", "-").encode(): v for k, v in headers.items()}, stream)
    for start in range(0, len(body), size):
        found.add(body[start : start + size])
    return found


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("body", "stream", "ids"),
    [
        (b'{"choices":[{"message":{"tool_calls":[{"id":"call"}]}}],"id":"a"}', False, ["a"]),
        (b'[{"meta_info":{"id":"a"}},{"meta_info":{"id":"b"}}]', False, ["a", "b"]),
        (b': wait\r\n\r\nevent: x\r\ndata: {"message":{"id":"a"}}\r\n\r\n', True, ["a"]),
        (b'data: {"response":{"id":"a"}}\n\ndata: {"id":"b"}\n\n', True, ["a"]),
        (b'{"id":7}', False, []),
        (b'{"id":"\xff"}', False, ["\ufffd"]),
        (b'{"id":"a', False, []),
    ],
)
def test_the_id_is_read_however_the_body_arrives(body, stream, ids, size):
    assert response_ids(opening(body, stream=stream, size=size)) == ids
    packed = opening(gzip.compress(body), stream=stream, size=size, content_encoding=b"gzip")
    assert response_ids(packed) == ids


def test_only_the_first_event_of_a_stream_is_held():
    frame = b'data: {"id":"a"}\n\n'
    assert opening(frame * 100, stream=True, size=len(frame)).pieces == [frame]


def test_ids_are_bounded_masked_and_on_one_line():
    headers = {b"x-request-id": b"my-secret\x1b[2J\xff" + b"x" * 9000, b"traceparent": b"00-no"}
    routed = opening(b'{"id":"a\\nb"}', x_request_id=b"from-router")
    meta = RequestMeta("chat", 1, None, False, b"", 0.0, headers, (routed, None))
    found = references_of(meta, ["my-secret"])
    own, routers = found.request_ids
    assert own.startswith("********* [2J") and len(own) == references.MAX_REFERENCE
    assert (routers, found.response_ids, found.trace_ids) == ("from-router", ["a b"], [])


@pytest.fixture
def old_store(tmp_path):
    return shutil.copytree(RELEASES / "48b1111" / "state", tmp_path / "state")


def version_of(folder):
    with closing(sqlite3.connect(folder / database.FILE_NAME)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def contents(folder):
    with Store.open(folder) as store:
        captures = [store.capture(each.id) for each in store.captures()]
        assert store.captures_for("unknown") == [] and store.captures_for(captures[0].id)
        return list(store.responses()), captures, store.incidents(), store.epochs()


def test_a_store_of_the_first_schema_reads_the_same_before_and_after_its_migration(old_store):
    before = contents(old_store)
    assert all(before) and version_of(old_store) == 1
    database.open_for_writing(old_store).close()
    assert contents(old_store) == before and version_of(old_store) == len(database.MIGRATIONS)


def test_commands_leave_the_schema_to_the_watchdog_that_may_be_using_it(old_store):
    assert epochs.mark(old_store, "a change") and retention.purge(old_store).captures
    assert version_of(old_store) == 1


def test_the_migration_writes_a_few_pages_however_many_rows_there_are(old_store):
    path = old_store / database.FILE_NAME
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for _ in range(12):
            connection.execute("INSERT INTO responses SELECT * FROM responses")
    with closing(database.open_for_writing(old_store)):
        written = path.with_name(f"{path.name}-wal").stat().st_size
    assert 0 < written < 64 << 10 < path.stat().st_size / 50


def test_the_index_holds_no_id_and_forgets_a_deleted_capture(tmp_path):
    row = ResponseRow(1.0, "main", "chat", "leak", "cause", 1, 1, 0, *[None] * 5)
    fields = {"sampling": {}, "load": {}, "findings": [], "outputs": [], "request": None}
    fields |= {"references": References(request_ids=["ticket-17"]), "streamed": False}
    with closing(database.open_for_writing(tmp_path)) as connection:
        for name in ("cap-0000000001", "cap-0000000002"):
            retention.index_capture(
                connection, Capture(id=name, response=row, path="/", **fields), 9
            )
        assert len(Store(connection, tmp_path).captures_for(" Ticket-17\n")) == 2
        assert not any(b"ticket" in path.read_bytes() for path in tmp_path.iterdir())
        retention.purge(tmp_path)
        assert connection.execute("SELECT count(*) FROM capture_references").fetchone() == (0,)
