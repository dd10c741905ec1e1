"""A real agent program finishes a task in which every call leaks, and the prompt names them all."""

import json
import os
import subprocess

import pytest

from support.clients import block, dsml
from support.product import Product
from support.tools import program

pytestmark = pytest.mark.tools
OFFLINE = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")


def run_opencode(url, folder, task):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    config = {
        "provider": {"local": provider | {"models": {"simulated": {}}}},
        "permission": "allow",
    }
    (folder / "opencode.json").write_text(json.dumps(config))
    env = {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), "PWD": str(folder)}
    env |= {f"OPENCODE_DISABLE_{name}": "1" for name in OFFLINE} | {"npm_config_offline": "true"}
    command = [program("opencode"), "run", "--title", "test", "--model", "local/simulated", task]
    return subprocess.check_output(
        command, cwd=folder, env=env, stdin=subprocess.DEVNULL, text=True, timeout=150
    )


@pytest.mark.parametrize("mode", ["repair", "observe"])
def test_opencode_finishes_its_task_only_with_repair(engine, tmp_path, mode):
    (source := tmp_path / "a.py").write_text("def add(a, b):\n    return a - b\n")
    check = "python3 -c 'import a; print(a.add(2, 3))' > result"
    leaks = [
        dsml("read", filePath=str(source)),
        dsml("edit", filePath=str(source), oldString="a - b", newString="a + b"),
        dsml("bash", command=check, description="Check"),
    ]
    replies = [{"content": f"Next step.\n\n{block(call)}"} for call in leaks]
    engine.script(*replies, {"content": "The bug is fixed."})
    task = f"Read {source}. Edit it, and replace a - b with a + b. Use bash for: {check}"
    with Product(engine.url, "--mode", mode) as product:
        product.wait_state("healthy")
        printed = run_opencode(product.url, tmp_path, task)
        salvaged = product.metric("repairs_total", action="salvage", outcome="succeeded")
    if mode == "repair":
        assert ((tmp_path / "result").read_text(), salvaged) == ("5\n", 3)
        assert "The bug is fixed." in printed and "DSML" not in printed
    else:
        assert "DSML" in printed and "a - b" in source.read_text()
