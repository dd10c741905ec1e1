"""Which epochs `compare` judges and splits."""

from itertools import count

import pytest
from typer.testing import CliRunner

from sglang_watchdog.cli.main import build
from sglang_watchdog.common.errors import UserError
from sglang_watchdog.forensics.compare.queries import compare_by
from sglang_watchdog.service.admin.compare_subprocess import Comparer
from sglang_watchdog.store import database
from sglang_watchdog.store.epochs import EpochWriter, LaunchRecord
from sglang_watchdog.store.reader import Store


class History:
    def __init__(self, connection, folder):
        self.connection, self.clock = connection, count(1000)
        self.epochs, self.store = EpochWriter(connection, folder), Store(connection, folder)
        self.epochs.watch("main", "http://main", next(self.clock))
        self.launch()

    def launch(self, **flags):
        self.epochs.start("main", LaunchRecord(next(self.clock), "0.5.23", flags), surely_new=True)

    def mark(self, note):
        self.epochs.mark(note, None, next(self.clock))

    def serve(self, bad, total, concurrency=1):
        at, epoch = next(self.clock), self.store.epoch_at("main").id
        self.connection.executemany(
            "INSERT INTO responses (at, engine, api, verdict, concurrency, tools, epoch)"
            " VALUES (?, 'main', 'chat', ?, ?, 0, ?)",
            [(at, "leak" if n < bad else "clean", concurrency, epoch) for n in range(total)],
        )

    def compare(self, by="epoch", **given):
        return compare_by(self.store, None, by, **given).to_json()


@pytest.fixture
def history(tmp_path):
    connection = database.open_for_writing(tmp_path)
    connection.execute("PRAGMA synchronous = OFF")
    yield History(connection, tmp_path)
    connection.close()


@pytest.fixture
def fixed(history):
    """Epoch 1 is bad under load, and epoch 2 is clean."""
    history.serve(0, 100)
    history.serve(40, 100, concurrency=70)
    history.mark("cache off")
    history.serve(0, 100)
    history.serve(0, 100, concurrency=70)
    return history


def test_the_verdict_on_a_change_stays_after_restarts_with_the_same_flags(fixed):
    verdict = fixed.compare()["sentence"]
    fixed.launch()
    assert fixed.compare()["sentence"] == verdict == "Better: the bad rate fell from 20% to 0%."
    fixed.serve(0, 5)
    fixed.launch()
    after = fixed.compare()["after"]
    assert (after["epoch"], after["epoch_ids"], after["total"]) == (2, [2, 3, 4], 205)
    assert after["label"] == "Epochs 2 to 4 (cache off; then 2 restarts with the same flags)"


def test_a_restart_just_before_a_change_does_not_shrink_the_baseline(history):
    history.serve(40, 200)
    history.launch()
    history.serve(0, 2)
    history.launch(page_size=1)
    history.serve(0, 200)
    found = history.compare()
    assert (found["outcome"], found["before"]["total"]) == ("better", 202)


def test_a_restart_is_judged_if_nothing_was_changed_or_if_it_is_named(history):
    history.serve(40, 100)
    history.launch()
    history.serve(0, 100)
    assert history.compare()["outcome"] == "better"
    history.mark("new kernel")
    history.serve(0, 100)
    assert "Epochs 1 and 2 have the same flags" in history.compare()["warnings"][0]
    assert history.compare(after=2)["before"]["epoch_ids"] == [1]


def test_a_split_covers_the_latest_configuration_that_has_responses(fixed):
    fixed.mark("nothing has come since")
    found = fixed.compare("concurrency")
    assert (found["label"], found["overall"]["total"]) == ("Epoch 2 (cache off)", 200)
    assert [epoch["id"] for epoch in found["epochs"]] == [1, 2, 3]


def test_a_split_covers_any_one_epoch_or_any_two(fixed, tmp_path):
    assert fixed.compare("concurrency", epoch=1)["overall"]["bad"] == 40
    sides = Comparer(tmp_path).ask(None, "concurrency", before=1, after=2)["sides"]
    assert [(side["label"], len(side["causes"])) for side in sides] == [
        ("Epoch 1 (start)", 1),
        ("Epoch 2 (cache off)", 0),
    ]
    command = ["compare", "--by", "concurrency", "--before", "1", "--state-dir", str(tmp_path)]
    lines = CliRunner().invoke(build(), command).stdout.splitlines()
    assert [line for line in lines if line.startswith("Epoch")] == [s["label"] for s in sides]


@pytest.mark.parametrize("bad", [0, 1])
def test_one_small_epoch_does_not_silence_the_warning_about_pooling(history, bad):
    history.serve(bad, 1)
    history.mark("cache on")
    history.serve(60, 200)
    history.mark("cache off")
    history.serve(2, 200)
    found = history.compare("concurrency", since=0)
    assert found["label"] == "Epochs 1 to 3, pooled across changes"
    assert "Epoch 2 is worse than epoch 3" in found["warnings"][0]


def test_a_few_responses_at_like_load_are_not_enough_to_call_a_rise_chance(history):
    history.serve(0, 8)
    history.serve(0, 6, concurrency=4)
    history.mark("more load")
    history.serve(5, 8)
    history.serve(11, 18, concurrency=30)
    assert history.compare()["sentence"].startswith("Not enough data")


@pytest.mark.parametrize(
    ("by", "given", "said"),
    [
        ("all", {"epoch": 9}, "has no epoch 9"),
        ("all", {"epoch": 1, "after": 2}, "without --before or --after"),
        ("all", {"before": 2}, "both sides are epoch 2"),
        ("all", {"after": 1}, "no earlier epoch has responses"),
        ("epoch", {"epoch": 1}, "--epoch goes with a split"),
    ],
)
def test_a_question_that_has_no_answer_says_why(fixed, by, given, said):
    with pytest.raises(UserError, match=said):
        fixed.compare(by, **given)
