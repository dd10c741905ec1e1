"""The file in a state directory that tells commands how to ask the watchdog which holds it."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec

from .private_files import write_private
from .state_dir import user_state_dir
from .tls import TlsSettings

_FILE, _LINK = "holder.json", ".holder"


class Contact(msgspec.Struct, frozen=True):
    url: str
    """Where its own host reaches the admin listener."""
    key: str
    ca: str | None = None
    server_name: str | None = None
    takes_port: bool = False
    process: str = ""
    """The `identity` of its supervisor, which outlives a crash."""
    mounts: str = ""
    """Its mount namespace, which tells apart containers that share their processes."""

    @property
    def tls(self) -> TlsSettings:
        return TlsSettings.model_validate({"ca": self.ca, "server_name": self.server_name})


def own_holder(url: str, key: str, tls: TlsSettings, *, takes_port: bool) -> Contact:
    ca, name = (str(tls.ca or "") or None, tls.server_name) if tls.cert else (None, None)
    return Contact(url, key, ca, name, takes_port, identity(os.getppid()), _namespace("mnt"))


def identity(pid: int) -> str:
    """It differs for a later process with that id, and in another container. "" if none runs."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if state == b"Z" else f"{pid} {int(fields[18])} {_namespace('pid')}"
    return ""


def runs_here(process: str) -> bool:
    pid = process.partition(" ")[0]
    return pid.isdecimal() and identity(int(pid)) == process


def read_holder(state_dir: Path) -> Contact | None:
    return _read(state_dir / _FILE)


def write_holder(state_dir: Path, holder: Contact) -> None:
    """A link in the usual place leads there, for a command that is not told the directory."""
    if read_holder(state_dir) == holder:
        return
    write_private(path := state_dir / _FILE, msgspec.json.encode(holder))
    with suppress(OSError):
        for link in user_state_dir().glob(f"*{_LINK}"):
            if link.readlink() == path or (holder.mounts in link.name and not link.exists()):
                link.unlink(missing_ok=True)
        (user_state_dir() / f"{secrets.token_hex(4)}-{holder.mounts}{_LINK}").symlink_to(path)


def running_holders(state_dir: Path | None) -> list[Contact]:
    """The watchdogs that run here: in that directory or, without one, this user's."""
    top, mounts = state_dir.expanduser() if state_dir else user_state_dir(), _namespace("mnt")
    paths: list[Path] = []
    # Containers and hosts may share a home.
    for pattern in (_FILE, f"node-*/{_FILE}") if state_dir else (f"*-{mounts}{_LINK}",):
        with suppress(OSError):
            paths += top.glob(pattern)
    found = {each for each in map(_read, paths) if each and runs_here(each.process)}
    return [each for each in found if each.mounts == mounts] or list(found)


def _read(path: Path) -> Contact | None:
    with suppress(OSError, ValueError, msgspec.MsgspecError):
        return msgspec.json.decode(path.read_bytes(), type=Contact)
    return None


def _namespace(kind: str) -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{boot}.{os.stat(f'/proc/self/ns/{kind}').st_ino}"
    return ""
