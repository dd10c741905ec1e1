import os

import msgspec
import pytest

from sglang_watchdog.common.private_files import write_private
from sglang_watchdog.store import database, retention, text_files
from sglang_watchdog.store.age_clock import Moment
from sglang_watchdog.store.records import Capture, ResponseRow


@pytest.fixture
def store(tmp_path):
    connection = database.open_for_writing(tmp_path)
    yield connection
    connection.close()


def write(folder, number, cause, size=0):
    row = ResponseRow(number, "e", "chat", "leak", cause, 1, 1, 0, None, None, None, None, None)
    fields = {"sampling": {}, "load": {}, "findings": [], "outputs": [], "request": "x" * size}
    capture = Capture(id=f"cap-{number:010}", response=row, path="/", streamed=False, **fields)
    path = text_files.capture_path(folder, capture.id)
    write_private(path, msgspec.json.encode(capture))
    return path


def indexed(store):
    return [int(found[4:]) for (found,) in store.execute("SELECT id FROM captures ORDER BY id")]


@pytest.mark.parametrize("growth", [0, 20])
def test_a_flood_pushes_out_only_its_own_oldest(store, tmp_path, growth):
    write(tmp_path, 0, "rare")
    for number in range(1, 200):
        write(tmp_path, number, "flood", growth * number)
    retention.reindex_captures(store, tmp_path)
    retention.fit_captures(store, tmp_path, max_size=40_000)
    kept, files = indexed(store), list((tmp_path / text_files.CAPTURES).iterdir())
    assert kept == [0, *range(kept[1], 200)] and len(files) == len(kept)
    assert 30_000 < sum(path.stat().st_size for path in files) <= 40_000


def test_the_busiest_period_pays_for_too_many_captures():
    quiet, busy = (
        retention.CaptureGroup("e", "loop", 1, 5, 50),
        retention.CaptureGroup("e", "loop", 2, 100, 1000),
    )
    assert retention.to_evict([quiet, busy], max_size=10**6, max_count=25) == {busy: 80}


def test_the_index_follows_the_files(store, tmp_path):
    first, _ = write(tmp_path, 1, "a"), write(tmp_path, 2, "a")
    retention.reindex_captures(store, tmp_path)
    half_written = first.rename(first.with_name(f"{first.name}.part"))
    write(tmp_path, 3, "a")
    write(tmp_path, 4, "a").write_text("{")
    retention.reindex_captures(store, tmp_path)
    assert indexed(store) == [2, 3] and not half_written.exists()


def test_old_text_expires_and_other_peoples_files_stay(tmp_path):
    old, new = (text_files.capture_path(tmp_path, f"cap-000000000{n}") for n in (1, 2))
    for path, at in ((old, 10), (new, 95), (old.with_name("notes.txt"), 10)):
        write_private(path, b"{}")
        os.utime(path, (at, at))
    retention.expire_text(tmp_path, max_age=50, moment=Moment(100))
    assert sorted(path.name for path in old.parent.iterdir()) == [new.name, "notes.txt"]
