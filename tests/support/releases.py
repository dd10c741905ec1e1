r"""Records what a release stores and what its manual shows, and reads both from today's product.

To add a release, check it out, and run this in `tests/`:

    unshare -r --uts --mount sh -c \
        'hostname gpu-1 && mount -t tmpfs none /var/lib && python -m support.releases NAME'

The state holds the host's name and its own path, which is why both are made neutral. A new route
must first be added to `ROUTES`. What has been recorded for a release is never edited.
"""

import json
import math
import os
import re
import shlex
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from sglang_watchdog.cli.main import build

from . import references
from .product import COMMAND, Product
from .receiver import Receiver
from .shared import ROOT
from .simulator import Simulator
from .waiting import wait_for

RELEASES = ROOT / "tests/data/releases"
CENTURY = "36500d"

# Each is called in this order, so those that change something come last.
ROUTES = (
    "GET /",
    "GET /metrics",
    "GET /livez",
    "GET /livez/engine",
    "GET /livez/engine/{name}",
    "GET /readyz",
    "GET /readyz/{name}",
    "GET /api/status",
    "GET /api/incidents?limit=5",
    "GET /api/incidents/{incident}",
    "GET /api/rates?engine={name}&span=60",
    "GET /api/compare?engine={name}&by=all",
    "GET /api/captures?engine={name}",
    "GET /api/captures/{capture}",
    "POST /api/resume",
    "POST /api/pause",
    "POST /api/drain",
    "POST /api/undrain",
    "POST /api/restart",
)
_PAUSE = {"engine": "sglang", "for": "1h", "reason": "maintenance"}
_REQUEST = {
    "model": "simulated",
    "messages": [{"role": "user", "content": "Read the ledger."}],
    "temperature": 0.6,
    "tools": [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}],
}


def lost(then, now, path=""):
    """List what is in `then` but is missing or different in `now`. Additions are allowed.

    A list of strings is compared as a set, and any other list is compared in order.
    """
    if isinstance(then, list) and isinstance(now, list):
        if all(isinstance(each, str) for each in then):
            return [f"{path}: {each} is gone" for each in then if each not in now]
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return [] if _same(then, now) else [f"{path}: was {then!r}, is {now!r}"]
    found = []
    for key, value in then.items():
        where = f"{path}/{key}"
        found += lost(value, now[key], where) if key in now else [f"{where} is gone"]
    return found


def _same(then, now):
    if isinstance(then, float) and isinstance(now, float):
        return math.isclose(then, now, rel_tol=1e-12)
    return then == now


# What the product offers, as lists of names.


def _commands():
    for name, command in typer.main.get_command(build()).commands.items():
        yield name
        options = [each for each in command.params if each.param_type_name == "option"]
        yield from (
            f"{name} {flag}" for each in options for flag in each.opts + each.secondary_opts
        )


def _settings(reference):
    return re.findall(r"(?m)^\| `(.+?)` \|", reference)


def _metrics(product):
    """Each metric with its type and with each of its labels; and the values of the labels."""
    metrics, labels = set(), set()
    for family in text_string_to_metric_families(product.request("GET", "/metrics").text):
        name = family.name.removeprefix("sglang_watchdog_") + "_total" * (family.type == "counter")
        pairs = {pair for sample in family.samples for pair in sample.labels.items()}
        metrics |= {f"{name} {family.type}", *(f"{name} by {label}" for label, _ in pairs)}
        labels |= {f"{name} {label}={value}" for label, value in pairs if label != "engine"}
    return {"metrics": metrics, "labels": labels}


def _keys(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _keys(each, f"{prefix}[]")
    elif isinstance(value, dict):
        for name, each in value.items():
            yield (key := f"{prefix}.{name}".lstrip("."))
            yield from _keys(each, key)


def _working_routes(product, **names):
    for route in ROUTES:
        method, path = route.format(**names).split()
        if product.request(method, path, json=_PAUSE if path == "/api/pause" else None).is_success:
            yield route


def documented(offered, root):
    """Keep the names that the manual shows. Its references list every setting and metric."""
    manual = "\n\n".join(path.read_text() for path in (root / "README.md", *root.glob("docs/*.md")))
    passages = re.split(r"\n\n|\n(?=\|)", manual)
    on_status = " ".join(passage for passage in passages if "/api/status" in passage)
    words, keys = _words(manual), _words(" ".join(re.findall(r"`.+?`", on_status)))
    return offered | {
        "commands": [name for name in offered["commands"] if _words(name) <= words],
        "status": [name for name in offered["status"] if _words(name) <= keys],
        "labels": [name for name in offered["labels"] if f"`{name.partition('=')[2]}`" in manual],
    }


def _words(text):
    return set(re.findall(r"[\w-]+", text))


# What the product reads in a stored state.


def _before(moment, value):
    """Drop the events and epochs that came after the recording, and conclusions in prose."""
    if isinstance(value, dict):
        prose = ("sentence", "warnings")
        return {key: _before(moment, each) for key, each in value.items() if key not in prose}
    if isinstance(value, list):
        return [_before(moment, each) for each in value if _time_of(each) <= moment]
    return value


def _time_of(entry):
    return entry.get("at", entry.get("began_at", 0)) if isinstance(entry, dict) else 0


def _copy(state, to, recorded_at):
    """Copy a state directory, and move its pause forward in time so that it has not expired.

    A pause lasts a week at most. In the copy it has as long to run as when it was recorded.
    """
    shutil.copytree(state, to)
    history = json.loads((to / "recovery.json").read_text())
    for record in history["engines"].values():
        record["paused_until"] += time.time() - recorded_at
    (to / "recovery.json").write_text(json.dumps(history))
    return to


def _read_back(product, pager, recorded_at):
    def ask(words):
        command = [*words.split(), "--json", "--state-dir", str(product.state_dir)]
        done = CliRunner().invoke(build(), command, catch_exceptions=False)
        return json.loads(done.stdout) if done.stdout else {"error": done.stderr}

    # The store is read only now, since a start is what brings it to today's schema.
    incidents = {each["id"]: each for each in product.incidents()}
    captures = [each["id"] for each in product.get("/api/captures")["captures"]]
    questions = ["incidents", "captures", "compare --before 1 --after 2"]
    questions += ["compare --by all --epoch 1"]
    reports = [f"report {each} --prompts" for each in (*incidents, *captures[:1])]
    answers = {words: ask(words) for words in questions + reports}
    recovery = product.status()["recovery"]
    kept = ("restarts_in_window", "gave_up", "paused", "pause_reason")
    found = {
        "commands": {words: answers[words] for words in questions},
        "reports": {
            words: answers[words].get("markdown", "") + json.dumps(answers[words].get("flags"))
            for words in reports
        },
        "incidents": incidents,
        "captures": {each: product.get(f"/api/captures/{each}") for each in captures},
        "recovery": {key: recovery.get(key) for key in kept},
        "last_restart": product.metric("last_restart_timestamp_seconds"),
        "pages": pager.pages(),
    }
    return _before(recorded_at, found)


def observe(state, recorded_at):
    """Start the product on a copy of a state. Returns what it offers, and what it reads there."""
    # Nothing may expire, however long ago the state was recorded.
    config = {
        "restart_command": "true",
        "captures": {"max_age": CENTURY, "max_row_age": CENTURY},
        "paging": {"retry_for": CENTURY},
        "spikes": {"resolve_after": CENTURY},
    }
    env = {"SGLANG_WATCHDOG_RECOVERY__WINDOW": CENTURY}
    with tempfile.TemporaryDirectory() as scratch, Receiver() as pager, Simulator() as engine:
        copy = _copy(state, Path(scratch, "state"), recorded_at)
        hook = ("--webhook", pager.url)
        with Product(engine.url, *hook, config=config, env=env, state_dir=copy) as product:
            product.wait_state("healthy")
            wait_for(lambda: product.status()["ranks"], what="the engine's ranks")
            wait_for(lambda: not product.metric("outbox_pages"), what="an empty outbox")
            stored = _read_back(product, pager, recorded_at)
            incident, capture = min(stored["incidents"]), min(stored["captures"])
            routes = _working_routes(product, name="sglang", incident=incident, capture=capture)
            offered = {
                "commands": set(_commands()),
                "settings": set(_settings(references.settings())),
                **_metrics(product),
                "status": set(_keys(product.get("/api/status"))),
                "routes": set(routes),
            }
    return {part: sorted(names) for part, names in offered.items()}, stored


# Recording.


def _ask(product, kind):
    url, body = product.url + "/v1/chat/completions", _REQUEST | {"simulate": kind}
    httpx.post(url, json=body, trust_env=False).raise_for_status()


def _has_said_all(incidents):
    """An update that is still due would be written by the reader, with its own host and paths."""
    diagnosed = any(each["diagnosis"] for each in incidents)
    return diagnosed and not any(each["update_due"] for each in incidents)


def _write_state(state):
    """Record an incident of each detector, two epochs, an undelivered page, and a pause."""
    with Simulator() as engine, Receiver() as pager:
        unwedge = ["curl", "-s", "--noproxy", "*", f"{engine.url}/simulator/reset", "-d", "{}"]
        flags = ["--wedged-after", "1s", "--restart-after", "4s", "--webhook", pager.url]
        flags += ["--restart-command", shlex.join(unwedge)]
        config = {"integrity": {"interval": 0.05, "token_floor": 10_000_000}}
        with Product(engine.url, *flags, config=config, state_dir=state) as product:
            product.wait_state("healthy")
            engine.wedge()
            pager.wait_for_page("wedge", "resolved")
            product.wait_metric("restarts_total", 1, outcome="recovered")
            engine.set(stale_share=1, error_share=1)
            while not pager.pages("degraded"):
                httpx.post(product.url + "/v1/chat/completions", json=_REQUEST, trust_env=False)
                time.sleep(0.5)
            pager.wait_for_page("corruption")
            engine.set(error_share=0)
            pager.default = 503
            for kind in [None] * 10 + ["leak", "leak", "broken_call"]:
                _ask(product, kind)
            product.cli("mark", "turned the hierarchical cache off").check_returncode()
            for kind in [None] * 6 + ["leak", "swallowed", "decay"]:
                _ask(product, kind)
            product.wait_metric("page_deliveries_total", 1, outcome="failed")
            wait_for(lambda: _has_said_all(product.incidents()), what="the spike's update")
            product.cli("pause", "--for", "7d", "--reason", "driver upgrade").check_returncode()
    with closing(sqlite3.connect(state / "incidents.db")) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def bisect(folder, *options):
    """The words of the recorded search. A path among them would tie it to one host."""
    engine = ["python", "-m", "sglang_watchdog.simulator", "--port", "30917"]
    engine += ["--enable-hierarchical-cache", "--cured-by", "disable_overlap_schedule=true"]
    options += ("--folder", str(folder), "--reproduce", "workload", "--concurrency", "4")
    return ["bisect", *options, "--", *engine, "--faults", '{"bad_share": 0.3}']


def _write_search(folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as scratch:
        words = [*COMMAND, *bisect(scratch)]
        with subprocess.Popen(words, env=os.environ | {"PATH": path}, **pipes) as search:
            next(line for line in search.stderr if line.startswith("Launch 3"))
            search.terminate()
            search.wait()
        folder.mkdir()
        shutil.copy(Path(scratch, "progress.json"), folder)


def _quoted(markdown, stored):
    """What a report quotes from the store. The words around it are free to change."""
    pieces = {piece.strip() for piece in re.split(r'[`|"\n]', markdown.replace("\\", ""))}
    return sorted(piece for piece in pieces if len(piece) > 5 and piece.encode() in stored)


def record(name):
    folder, state = RELEASES / name, Path("/var/lib/sglang-watchdog")
    assert socket.gethostname() == "gpu-1" and not state.exists(), __doc__
    assert not folder.exists(), f"{name} is recorded already"
    _write_state(state)
    recorded_at = time.time()
    passing = shutil.ignore_patterns("*.reserve", "*lock", "*.pid", "*-wal", "*-shm")
    shutil.copytree(state, folder / "state", ignore=passing)
    _write_search(folder / "bisect")
    offered, stored = observe(folder / "state", recorded_at)
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    stored["reports"] = {key: _quoted(text, written) for key, text in stored["reports"].items()}
    stored["recorded_at"] = recorded_at
    for file, content in (("documented.json", documented(offered, ROOT)), ("stored.json", stored)):
        text = json.dumps(content, indent=1, sort_keys=True, ensure_ascii=False)
        (folder / file).write_text(text + "\n", encoding="utf-8")
    for path in (tempfile.gettempdir(), sys.prefix, str(ROOT)):
        assert path.encode() not in written, f"the state names {path}; do not commit it"


if __name__ == "__main__":
    record(*sys.argv[1:])
