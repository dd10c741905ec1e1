"""A real systemd, as a user manager in a control group and a mount namespace of its own."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from .tools import output_of, program
from .waiting import wait_for

# A user manager expects two paths in /run/systemd that the system manager normally creates.
_START = """set -e
for group in "$@"; do echo $$ > "$group/cgroup.procs"; done
mount -t tmpfs tmpfs /run
mkdir -p /run/systemd/system
ln -s "$XDG_RUNTIME_DIR/systemd/inaccessible" /run/systemd/inaccessible
exec "$0" --user --log-target=console --unit=basic.target
"""
_ROOT = Path("/sys/fs/cgroup")


class Systemd:
    def __init__(self, home, run):
        self.home, self.run = home, run
        self.env = {"XDG_RUNTIME_DIR": str(run), "XDG_CONFIG_HOME": f"{home}/config"}
        self._units = home / "config/systemd/user"
        self._units.mkdir(parents=True)

    def ctl(self, *words):
        return output_of("systemctl", "--user", *words, env=os.environ | self.env).strip()

    def show(self, unit, name):
        return self.ctl("show", "--value", "--property", name, unit)

    def add(self, name, text):
        (self._units / name).write_text(text)
        self.ctl("daemon-reload")


@contextlib.contextmanager
def user_manager():
    manager = program("/lib/systemd/systemd")
    if subprocess.run([program("unshare"), "--mount", "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made")
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        # systemd clears a unit's runtime directory only if it is in memory, as /run is.
        run = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        systemd = Systemd(Path(home), Path(run))
        trees = [_ROOT, _ROOT / "unified", _ROOT / "systemd"]
        groups = [tree / systemd.home.name for tree in trees if (tree / "cgroup.procs").exists()]
        try:
            for group in groups:
                group.mkdir()
                stack.callback(_remove, group)
        except OSError:
            pytest.skip("no control group can be made")
        process = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", _START, manager, *groups],
            env=systemd.env | {"PATH": os.environ["PATH"], "HOME": str(systemd.home)},
        )
        stack.callback(process.wait, 90)
        stack.callback(process.terminate)
        wait_for((systemd.run / "systemd/private").exists, 30, "systemd to listen")
        yield systemd


def _remove(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
