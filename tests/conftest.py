import gc
import os
import sys
import tempfile
import uuid

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support.cases")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Where bytecode files are switched off, give the whole run a temporary folder for them.

    Otherwise each start of the watchdog compiles its dependencies again, and takes twice as long.
    """
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        folder = tempfile.TemporaryDirectory(prefix="bytecode-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = folder.name
        sys.dont_write_bytecode = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the imported modules, which live as long as the run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def own_state_home(tmp_path_factory):
    """Keep the developer's own settings and state out of every test and every shared fixture."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SGLANG_WATCHDOG_")]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", home := str(tmp_path_factory.mktemp("state-home")))
        yield home


@pytest.fixture(autouse=True)
def empty_state_home(monkeypatch, tmp_path_factory):
    """No test sees the default state directories that another has made."""
    # Few tests use this folder, and `tmp_path` would create one for each of thousands.
    state_home = tmp_path_factory.getbasetemp() / f"xdg-state-{uuid.uuid4().hex[:8]}"
    monkeypatch.setenv("XDG_STATE_HOME", str(state_home))


def pytest_terminal_summary(terminalreporter, config):
    """Say how to run the slow tests when the default selection has left them out."""
    left_out = terminalreporter.stats.get("deselected", ())
    count = sum(item.get_closest_marker("slow") is not None for item in left_out)
    if count and "not slow" in config.option.markexpr:
        terminalreporter.write_line(
            f"{count} slow tests were left out. Run them with: .venv/bin/pytest -q -m slow"
        )
