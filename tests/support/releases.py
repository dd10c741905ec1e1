r"""Records what a release offers and stores, and takes the same readings from today's product.

To add a release, run this in `tests/` with the Python of an environment that has it installed:

    unshare -r --uts --mount sh -c \
        'hostname gpu-1 && mount -t tmpfs none /var/lib && python -m support.releases NAME'

The state holds the host's name and its own path, which is why both are made neutral. A new route
must first be added to the lists below. What has been recorded for a release is never edited.
"""

import enum
import inspect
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
import typing
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

# All but `api` are internal. When one of them moves, only this module needs to follow.
from sglang_watchdog import api
from sglang_watchdog.cli.main import build
from sglang_watchdog.common.errors import UserError
from sglang_watchdog.service.config.model import Config
from sglang_watchdog.service.config.sources import SHORTHANDS, load_config

from .product import COMMAND, Product
from .receiver import Receiver
from .simulator import Simulator
from .waiting import free_port, wait_for

RELEASES = Path(__file__).parents[1] / "data" / "releases"
CENTURY = "36500d"

# Each is called in this order, so those that change something come last.
ADMIN_ROUTES = (
    "GET /",
    "GET /static/icon.svg",
    "GET /metrics",
    "GET /livez",
    "HEAD /livez",
    "GET /livez/engine",
    "GET /livez/engine/{name}",
    "GET /readyz",
    "HEAD /readyz",
    "GET /readyz/{name}",
    "HEAD /readyz/{name}",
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
WORKER_ROUTES = ("GET /livez", "GET /api/stacks")
SIMULATOR_ROUTES = (
    "GET /simulator/state",
    "GET /simulator/requests",
    "POST /simulator/faults",
    "POST /simulator/script",
    "POST /simulator/reset",
)
_BODIES = {
    "/api/pause": {"engine": "sglang", "for": "1h", "reason": "maintenance"},
    "/simulator/faults": {"bad_share": 0.5, "mix": {"leak": 1, "decay": 1}},
    "/simulator/script": {"replies": ["leak", {"content": "Hi"}], "match": "a", "repeat": True},
}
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
        return [] if _holds(then, now, path) else [f"{path}: was {then!r}, is {now!r}"]
    found = []
    for key, value in then.items():
        where = f"{path}/{key}"
        found += lost(value, now[key], where) if key in now else [f"{where} is gone"]
    return found


def _holds(then, now, path):
    if path.endswith("/required"):
        return now <= then
    if path.endswith("/repeats"):
        return now >= then
    if isinstance(then, float) and isinstance(now, float):
        return math.isclose(then, now, rel_tol=1e-12)
    return then == now


# What can be read without starting anything.


def commands():
    root = typer.main.get_command(build())
    return {name: _command(each) for name, each in {"": root, **root.commands}.items()}


def _command(command):
    flags, arguments = {}, []
    for each in command.params:
        if each.param_type_name == "argument":
            arguments.append({"values": each.nargs})
            continue
        facts = {"takes_value": not each.is_flag, "repeats": each.multiple}
        facts |= {"variable": each.envvar} if each.envvar else {}
        flags |= dict.fromkeys([*each.opts, *each.secondary_opts], facts)
    required = sum(each.required for each in command.params)
    return {"flags": flags, "arguments": arguments, "required": required}


def _types_in(annotation):
    """Each class or literal inside an annotation, with `[]` for every collection around it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        yield "", annotation
    elif arguments:
        mark = "[]" if origin in (tuple, list, set, frozenset, dict) else ""
        for argument in arguments:
            yield from ((mark + inner, found) for inner, found in _types_in(argument))
    elif isinstance(annotation, type):
        yield "", annotation


def config_keys(model=Config, prefix=""):
    """Each key, with the words that it takes if it is a choice."""
    keys = {}
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        keys[key] = []
        for mark, found in _types_in(field.annotation):
            if not isinstance(found, type):
                keys[key] += typing.get_args(found)
            elif issubclass(found, enum.Enum):
                keys[key] += [member.value for member in found]
            elif issubclass(found, BaseModel):
                keys |= config_keys(found, f"{key}{mark}.")
    return keys


def load(settings):
    """The settings as the product reads them from a file, or its error message."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(settings, file)
        file.flush()
        try:
            return load_config(Path(file.name))
        except UserError as error:
            return str(error)


def python_names():
    """The names in `__all__`. Others, such as `judge_saved`, are not part of the promise."""
    found = {}
    for name in api.__all__:
        value = getattr(api, name)
        found[name] = _attributes(value) if isinstance(value, type) else _signature(value)
    return found


def _signature(function):
    parameters = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        facts = parameters[each.name] = {"by_name": each.kind is not each.POSITIONAL_ONLY}
        if each.kind is not each.KEYWORD_ONLY:
            facts["position"] = position
        if each.default is not each.empty:
            facts["default"] = repr(each.default)
    required = sum("default" not in facts for facts in parameters.values())
    return {"parameters": parameters, "required": required}


def _attributes(cls, prefix=""):
    """Every path such as `choices[].report.mendable`, with the members if it leads to an enum."""
    is_enum = issubclass(cls, enum.Enum)
    hints = {} if is_enum else typing.get_type_hints(cls)
    for name, member in inspect.getmembers(cls, lambda member: isinstance(member, property)):
        hints[name] = typing.get_type_hints(member.fget).get("return")
    paths = {}
    if is_enum:
        paths[prefix.rstrip(".")] = [f"{member.name}={member.value}" for member in cls]
    for name, hint in hints.items():
        if not name.startswith("_"):
            paths[prefix + name] = []
            for mark, found in _types_in(hint):
                if found.__module__.startswith("sglang_watchdog"):
                    paths |= _attributes(found, f"{prefix}{name}{mark}.")
    return paths


# What can be read only from running processes.


@contextmanager
def _worker():
    address = f"127.0.0.1:{free_port()}"
    process = subprocess.Popen(
        [*COMMAND, "worker", "--listen", address],
        env=os.environ | {"SGLANG_WATCHDOG_WORKER_TOKEN": "token"},
    )
    try:
        yield f"http://{address}"
    finally:
        process.kill()
        process.wait()


def _keys(value, prefix=""):
    if isinstance(value, list):
        return {key for each in value for key in _keys(each, prefix + "[]")}
    found = set()
    for name, each in value.items() if isinstance(value, dict) else ():
        key = f"{prefix}.{name}".lstrip(".")
        # The simulator's journal repeats bodies and headers, whose keys are the sender's.
        found |= {key, *(() if name in ("body", "headers") else _keys(each, key))}
    return found


def _call(url, routes, **names):
    """Each route's status, and the keys of its answer."""
    found = {}
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for route in routes:
            method, path = route.format(**names).split()
            answer = http.request(method, path, json=_BODIES.get(path))
            is_json = answer.content and "json" in answer.headers.get("content-type", "")
            keys = sorted(_keys(answer.json())) if is_json else []
            found[route] = {"status": answer.status_code, "keys": keys}
    return found


def _listens(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) == 0


def _metrics(product):
    found = {}
    for family in text_string_to_metric_families(product.request("GET", "/metrics").text):
        labels = {}
        for sample in family.samples:
            for label, value in sample.labels.items():
                labels.setdefault(label, set()).update(() if label == "version" else [value])
        name = family.name + ("_total" if family.type == "counter" else "")
        if not name.endswith("_created"):
            found[name] = {"type": family.type, "labels": {k: sorted(labels[k]) for k in labels}}
    return found


def _simulator_flags():
    command = [sys.executable, "-m", "sglang_watchdog.simulator", "--help"]
    usage = subprocess.check_output(command, text=True, env=os.environ | {"NO_COLOR": "1"})
    return {
        flag: {"takes_value": bool(value), "choices": choices.split(",") if choices else []}
        for flag, value, choices in re.findall(r"(?m)^  (--[\w-]+)( \{(.*?)\}| \w+)?", usage)
    }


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


def _read_back(product, pager, pool, recorded_at):
    def ask(words):
        done = product.cli(*words.split(), "--json")
        return json.loads(done.stdout) if done.stdout else {"error": done.stderr}

    # The store is read only now, since a start is what brings it to today's schema.
    incidents = {each["id"]: each for each in product.incidents()}
    captures = [each["id"] for each in product.get("/api/captures")["captures"]]
    questions = ["incidents", "captures", "compare --before 1 --after 2"]
    questions += ["compare --by all --epoch 1"]
    reports = [f"report {each} --prompts" for each in (*incidents, *captures[:1])]
    answers = dict(zip(questions + reports, pool.map(ask, questions + reports), strict=True))
    recovery = product.status()["recovery"]
    kept = ("restarts_in_window", "gave_up", "paused", "pause_reason")
    found = {
        "commands": {words: answers[words] for words in questions},
        "reports": {words: answers[words].get("markdown", "") for words in reports},
        "incidents": incidents,
        "captures": {each: product.get(f"/api/captures/{each}") for each in captures},
        "recovery": {key: recovery.get(key) for key in kept},
        "last_restart": product.metric("last_restart_timestamp_seconds"),
        "pages": pager.pages(),
    }
    return _before(recorded_at, found)


def _has_new_row(product, since):
    points = product.get("/api/rates?engine=sglang&span=60")["points"]
    return any(point["at"] > since - 1 for point in points)


def observe(state, recorded_at):
    """Start the product on a copy of a state. Returns what it offers, and what it reads there."""
    # Nothing may expire, however long ago the state was recorded.
    config = {
        "restart_command": "true",
        "captures": {"max_age": CENTURY, "max_row_age": CENTURY},
        "paging": {"retry_for": CENTURY},
        "spikes": {"resolve_after": CENTURY},
    }
    env, began = {"SGLANG_WATCHDOG_RECOVERY__WINDOW": CENTURY}, time.time()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(4) as pool,
        _worker() as worker,
        Receiver() as pager,
        Simulator() as engine,
    ):
        flags = pool.submit(_simulator_flags)
        copy = _copy(state, Path(scratch, "state"), recorded_at)
        hook = ("--webhook", pager.url)
        with Product(engine.url, *hook, config=config, env=env, state_dir=copy) as product:
            product.wait_state("healthy")
            wait_for(lambda: product.status()["ranks"], what="the engine's ranks")
            wait_for(lambda: product.status()["evidence"]["processes"], what="its processes")
            wait_for(lambda: not product.metric("outbox_pages"), what="an empty outbox")
            stored = _read_back(product, pager, pool, recorded_at)
            # Some answers have all their keys only once a new response has been stored.
            _ask(product, None)
            wait_for(lambda: _has_new_row(product, began), what="a response to be stored")
            names = {
                "name": "sglang",
                "incident": min(stored["incidents"], default="none"),
                "capture": min(stored["captures"], default="none"),
            }
            offered = {"metrics": _metrics(product)}
            offered["admin_routes"] = _call(product.admin_url, ADMIN_ROUTES, **names)
        wait_for(lambda: _listens(worker), what="the worker")
        # With no token it refuses to sample, which shows the route and touches no process.
        offered["worker_routes"] = _call(worker, WORKER_ROUTES)
        offered["simulator_routes"] = _call(engine.url, SIMULATOR_ROUTES)
        offered["simulator_flags"] = flags.result()
    offered |= {"commands": commands(), "config_keys": config_keys(), "python": python_names()}
    return offered, stored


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
    offered["config_shorthands"] = {short: ".".join(key) for short, key in SHORTHANDS.items()}
    stored["recorded_at"] = recorded_at
    for file, content in (("interface.json", offered), ("stored.json", stored)):
        text = json.dumps(content, indent=1, sort_keys=True, ensure_ascii=False)
        (folder / file).write_text(text + "\n", encoding="utf-8")
    for path in (tempfile.gettempdir(), sys.prefix, str(Path(api.__file__).parent)):
        assert path.encode() not in written, f"the state names {path}; do not commit it"


if __name__ == "__main__":
    record(*sys.argv[1:])
