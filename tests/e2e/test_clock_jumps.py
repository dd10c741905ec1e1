"""A wall clock that is wrong deletes nothing, and what is really old still goes."""

import os
import sqlite3
import time
from contextlib import closing

import pytest

from support.clients import CHAT, HELLO, WITH_TOOLS, http
from support.product import Product
from support.simulator import Simulator
from support.waiting import wait_for
from support.wrong_clock import WrongClock

pytestmark = pytest.mark.slow
DAY = 86400


def sql(product, statement):
    with closing(sqlite3.connect(product.state_dir / "incidents.db")) as store, store:
        return [row[0] for row in store.execute(statement)]


def store_one(product, request=HELLO):
    """Old rows are deleted in the transaction that stores a new one."""
    [before] = sql(product, count := "SELECT count(*) FROM responses")
    http.post(product.url + CHAT, json=request).raise_for_status()
    wait_for(lambda: sql(product, count) == [before + 1], what="a new row")


def restart(product, clock, shift):
    product.stop()
    clock.shift(shift)
    product.start().wait_state("healthy")


@pytest.mark.parametrize("shift", [40 * DAY, -40 * DAY])
def test_a_wrong_clock_deletes_nothing_while_it_runs_or_when_it_starts(tmp_path, shift):
    clock = WrongClock(tmp_path / "clock")
    with Simulator() as engine, Product(engine.url, env=clock.env) as product:
        product.wait_state("healthy")
        store_one(product, WITH_TOOLS | {"simulate": "leak"})
        product.wait_metric("captures_total", 1)
        [capture] = (product.state_dir / "captures").iterdir()
        for each in shift, 0:
            clock.shift(each)
            store_one(product)
        for each in shift, 0:
            restart(product, clock, each)
            store_one(product)
        stamps = sql(product, "SELECT at FROM responses")
        assert len(stamps) == 5 and max(stamps) < time.time() + 1 and capture.exists()

        sql(product, f"UPDATE responses SET at = at - {31 * DAY} WHERE rowid = 1")
        os.utime(capture, (0, time.time() - 8 * DAY))
        restart(product, clock, 0)
        wait_for(lambda: sql(product, "SELECT count(*) FROM responses") == [4])
        assert not capture.exists()
