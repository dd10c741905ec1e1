"""A router's epochs carry the engines behind it, and `compare` and `report` show them."""

from itertools import count

import msgspec
import pytest

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.common.private_files import write_private
from sglang_watchdog.forensics.compare.queries import compare_by
from sglang_watchdog.forensics.report.document import write_report
from sglang_watchdog.store import database, text_files
from sglang_watchdog.store.epochs import EpochWriter, LaunchRecord
from sglang_watchdog.store.reader import Store
from sglang_watchdog.store.records import Capture, ResponseRow

PAIR = ("prefill", "decode")


class Deployment:
    """Writes to a store what a watchdog would, with a clock that ticks at each step."""

    def __init__(self, connection, folder):
        self.connection, self.folder, self.clock = connection, folder, count(1000)
        self.epochs, self.store = EpochWriter(connection, folder), Store(connection, folder)

    def start_watchdog(self, behind=PAIR):
        for name in PAIR:
            self.epochs.watch(name, f"http://{name}", next(self.clock))
        self.epochs.watch("router", "http://router", next(self.clock), behind)
        for name in PAIR:
            self.launch(name, behind, surely_new=False)

    def launch(self, name, behind=PAIR, *, version="0.5.23", surely_new=True, **flags):
        flags = {"enable_hierarchical_cache": True, "disaggregation_mode": name} | flags
        launch = LaunchRecord(next(self.clock), version, flags)
        self.epochs.start(name, launch, surely_new=surely_new)
        self.epochs.follow("router", behind, launch.at)

    def serve(self, bad, total):
        at, epoch = next(self.clock), self.store.epoch_at("router").id
        for number in range(total):
            verdict, cause = ("leak", "unparsed_call") if number < bad else ("clean", None)
            row = ResponseRow(at, "router", "chat", verdict, cause, 1, 1, 0, *[None] * 6, epoch)
            self.connection.execute(
                f"INSERT INTO responses VALUES ({','.join('?' * len(row))})", row
            )
        return row

    def compare(self, engine=None):
        return compare_by(self.store, engine, "epoch").to_json()

    def report(self, request=None, cached_tokens=None):
        row = self.serve(1, 1)._replace(cached_tokens=cached_tokens)
        fields = {"sampling": {}, "load": {}, "findings": [], "outputs": [], "request": request}
        capture = Capture(id="cap-0123456789", response=row, path="/", streamed=False, **fields)
        path = text_files.capture_path(self.folder, capture.id)
        write_private(path, msgspec.json.encode(capture))
        return write_report(self.store, capture.id).markdown.replace("\\", "")


@pytest.fixture
def unwatched(tmp_path):
    connection = database.open_for_writing(tmp_path)
    connection.execute("PRAGMA synchronous = OFF")
    yield Deployment(connection, tmp_path)
    connection.close()


@pytest.fixture
def pair(unwatched):
    unwatched.start_watchdog()
    unwatched.serve(30, 100)
    return unwatched


def test_starts_of_the_watchdog_alone_begin_no_epoch(pair):
    pair.start_watchdog()
    [epoch] = pair.store.epochs("router")
    assert {name: server.version for name, server in epoch.behind.items()} == dict.fromkeys(
        PAIR, "0.5.23"
    )
    assert epoch.arguments == {}


def test_restarting_both_servers_for_one_change_is_one_step(pair):
    pair.epochs.mark("cache off", None, next(pair.clock))
    pair.launch("decode", enable_hierarchical_cache=False)
    pair.launch("prefill", version="1.0.1")
    pair.launch("decode", enable_hierarchical_cache=False)
    pair.serve(0, 100)
    found = pair.compare()
    assert found["outcome"] == "better"
    assert [epoch["change"] for epoch in found["epochs"]] == [
        "start",
        "cache off; prefill.version: 0.5.23 → 1.0.1; "
        "decode.enable_hierarchical_cache: true → false",
    ]


def test_a_few_responses_between_two_restarts_do_not_hide_the_comparison(pair):
    pair.launch("decode", enable_hierarchical_cache=False)
    pair.serve(0, 3)
    pair.launch("prefill", enable_hierarchical_cache=False)
    pair.serve(0, 100)
    found = pair.compare()
    assert (found["outcome"], found["before"]["total"]) == ("better", 100)
    assert "too few responses" in found["warnings"][0]


def test_an_engine_behind_a_router_is_marked_and_compared_through_it(pair):
    marked = pair.epochs.mark("new kernel", "decode", next(pair.clock))
    assert [epoch.engine for epoch in marked] == ["decode", "router"]
    pair.start_watchdog()
    pair.serve(0, 100)
    found = pair.compare("decode")
    assert (found["engine"], found["outcome"]) == ("router", "better")
    assert found["after"]["epoch"] == marked[1].id and "its router" in found["warnings"][0]


def test_an_epoch_from_before_the_engines_were_known_is_not_given_their_flags(unwatched):
    unwatched.start_watchdog(behind=())
    unwatched.serve(30, 100)
    unwatched.start_watchdog()
    epochs = unwatched.store.epochs("router")
    assert [(tuple(epoch.behind), epoch.changes) for epoch in epochs] == [((), []), (PAIR, [])]


def test_the_report_names_each_engine_with_its_version_its_change_and_its_risks(pair):
    pair.launch("decode", version="1.0.1", enable_hierarchical_cache=False)
    pair.launch("prefill")
    report = pair.report()
    assert "| Setting | prefill | decode |" in report
    assert "| version | `0.5.23` | `1.0.1` |" in report
    assert "decode.enable_hierarchical_cache: true → false" in report
    assert "On prefill: The hierarchical cache is on." in report


@pytest.mark.parametrize(
    ("cached_tokens", "said"),
    [(0, "confirmed"), (53, "asked for, but tokens were cached"), (None, "asked for, but not con")],
)
def test_the_report_says_whether_a_salted_request_bypassed_the_cache(pair, cached_tokens, said):
    request = f'{{"cache_salt":"watchdog-{"0" * 32}"}}'
    assert f"| Cache bypass | {said}" in pair.report(request, cached_tokens)
    assert "Cache bypass" not in pair.report('{"cache_salt":"mine"}', cached_tokens)


def test_a_past_mark_takes_over_the_routers_responses_since_then(pair):
    changed_at = pair.serve(0, 200).at
    marked = pair.epochs.mark("cache off", "decode", changed_at, past=True)
    assert [(e.engine, e.began_at) for e in marked] == [
        ("decode", changed_at),
        ("router", changed_at),
    ]
    found = pair.compare()
    assert (found["before"]["total"], found["after"]["total"]) == (100, 200)
    pair.start_watchdog()
    assert pair.store.epoch_at("router").id == marked[1].id


def test_a_past_mark_cannot_go_before_a_later_epoch_of_the_router(pair):
    changed_at = pair.serve(0, 10).at
    pair.launch("prefill")
    before = pair.store.epochs()
    with pytest.raises(UserError, match="of router began later"):
        pair.epochs.mark("cache off", "decode", changed_at, past=True)
    assert pair.store.epochs() == before
