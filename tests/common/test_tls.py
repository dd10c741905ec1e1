"""The TLS files, and what a watchdog and its caller are told when they do not fit."""

import asyncio
from contextlib import asynccontextmanager
from datetime import datetime

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from fastapi import FastAPI

from sglang_watchdog.common.address import Address, listen_on
from sglang_watchdog.common.errors import UserError
from sglang_watchdog.common.http import HttpError, request
from sglang_watchdog.common.tls import TlsSettings
from sglang_watchdog.service.admin.server import AdminServer
from sglang_watchdog.service.config.sources import load_config
from support.certificates import NAME, Secret


@pytest.fixture
def secret(tmp_path):
    return Secret(tmp_path / "secret")


@asynccontextmanager
async def serving(**settings):
    app, callers = FastAPI(), []
    app.get("/")(lambda: "ok")
    server = AdminServer(app, TlsSettings(**settings), callers.append)
    with listen_on(Address("127.0.0.1", 0), "a test") as bound:
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/"
        running = asyncio.create_task(server.run_on(bound))
        try:
            yield url, callers
        finally:
            server.stop()
            await running


async def ask(url, **settings):
    try:
        return (await request("GET", url, timeout=30, tls=TlsSettings(**settings))).status
    except HttpError as error:
        return str(error)


def with_password(path):
    return serialization.load_pem_private_key(path.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"a password"),
    )


@pytest.mark.parametrize(
    ("setting", "content", "message"),
    [
        *((name, None, "cannot read .*: No such file") for name in ("cert", "key", "ca")),
        *((name, lambda _: b"", "holds no certificate") for name in ("cert", "ca")),
        ("cert", lambda secret: secret.key.read_bytes(), "holds no certificate"),
        ("key", lambda secret: secret.cert.read_bytes(), "holds no private key"),
        ("key", lambda _: trustme.CA().private_key_pem.bytes(), "is not the key of"),
        (
            "key",
            lambda _: trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes(),
            "is not the key of",
        ),
        ("key", lambda secret: with_password(secret.key), "has a password"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(secret, tmp_path, setting, content, message):
    if content:
        (tmp_path / "bad").write_bytes(content(secret))
    with pytest.raises(UserError, match=f"^tls.{setting}: .*{message}"):
        TlsSettings(**secret.settings | {setting: tmp_path / "bad"}).check_files()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cert": "a"}, "give both cert and key"),
        *(({"server_name": name}, "not a host name") for name in ("", ".a", "*.a", "https://a")),
    ],
)
def test_settings_that_cannot_work_are_refused(given, message):
    with pytest.raises(UserError, match=message):
        load_config(None, {"tls": given})


def test_a_certificate_that_its_own_commands_would_refuse_is_a_warning(secret):
    def warning(**changed):
        return TlsSettings(**secret.settings | changed).own_certificate_warning("127.0.0.1")

    assert warning() is None
    assert "for another name" in warning(server_name=None)
    assert "not trusted" in warning(ca=None)
    secret.rotate(secret.authority, not_after=datetime(2001, 1, 1))
    assert "has expired" in warning()


async def test_both_sides_are_told_of_a_mismatch(secret):
    async with serving(**secret.settings) as (url, callers):
        assert "if it speaks TLS, set tls.ca" in await ask(url)
        assert "spoke plain HTTP" in callers[-1]
        assert "not trusted; set tls.ca" in await ask(url, server_name=NAME)
        assert "another name; set tls.server_name" in await ask(url, ca=secret.ca)
        assert "did not finish the TLS handshake" in callers[-1]
        assert await ask(url, ca=secret.ca, server_name=NAME) == 200 and callers[-1] == ""
    async with serving() as (url, callers):
        assert await ask(url, ca=secret.ca) == "it does not speak TLS; set tls.cert there"
        assert callers == ["spoke TLS, but this host has no tls.cert"]


async def test_an_address_can_be_the_name(tmp_path):
    secret = Secret(tmp_path / "secret", name="127.0.0.1")
    async with serving(cert=secret.cert, key=secret.key) as (url, _):
        assert await ask(url, ca=secret.ca) == 200


async def test_rotated_files_are_used_and_bad_ones_leave_the_last_good(secret, tmp_path):
    (old := tmp_path / "old.crt").write_bytes(secret.ca.read_bytes())
    async with serving(**secret.settings) as (url, _):
        assert await ask(url, **secret.settings) == 200
        secret.rotate(trustme.CA())
        assert await ask(url, **secret.settings) == 200
        assert "not trusted" in await ask(url, ca=old, server_name=NAME)
        secret.key.write_text("half")
        secret.ca.unlink()
        assert await ask(url, **secret.settings) == 200
