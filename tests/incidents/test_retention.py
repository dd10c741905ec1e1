import os

from sglang_watchdog.incidents import retention, text_files
from sglang_watchdog.incidents.records import CaptureSummary


def summary(number, cause):
    return CaptureSummary(
        id=f"{cause}{number}", at=number, engine="e", verdict="leak", cause=cause, size=10
    )


def test_a_flood_pushes_out_only_its_own_kind():
    captures = [summary(0, "rare"), *(summary(n, "flood") for n in range(1, 500))]
    evicted = retention.to_evict(captures, max_size=1000, max_count=10_000)
    assert len(evicted) == 400 and "rare0" not in evicted and "flood499" not in evicted


def test_old_text_expires_and_other_peoples_files_stay(tmp_path):
    old, new = (text_files.capture_path(tmp_path, f"cap-000000000{n}") for n in (1, 2))
    for path, at in ((old, 10), (new, 95), (old.with_name("notes.txt"), 10)):
        text_files.write_private(path, b"{}")
        os.utime(path, (at, at))
    retention.expire_text(tmp_path, max_age=50, now=100)
    assert sorted(path.name for path in old.parent.iterdir()) == [new.name, "notes.txt"]
