"""DeepSeek's encoders, as SGLang calls them."""

import contextlib
import json
import subprocess
import threading

import pytest

from sglang_watchdog.wire.decoding import encode

from .real_engine import HOME
from .shared import ROOT


@contextlib.contextmanager
def renderer(spec):
    """Yields a function that gives a chat request's `prompt`, `ids` and `stage`, or an `error`."""
    if not list(HOME.glob("venv/lib/*/site-packages/deepseek_recipe")):
        pytest.skip("needs the CPU build of SGLang, with deepseek_recipe")
    script, lock = ROOT / "tests/relay/continuation/render_deepseek.py", threading.Lock()
    command = [HOME / "venv/bin/python", script, spec, HOME / "model/tokenizer.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def render(body):
            with lock:
                process.stdin.write(encode(body) + b"\n")
                process.stdin.flush()
                return json.loads(process.stdout.readline())

        yield render
