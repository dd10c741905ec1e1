"""Without a token, the admin listener tells the machine's users apart."""

import os
import pwd
import signal
import socket
from http.client import HTTPConnection

import pytest

from support.clients import CHAT, WITH_TOOLS, block, dsml, http
from support.product import Product
from support.waiting import free_port, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user"),
]

CONTROLS = ("pause", "resume", "restart", "drain", "undrain", "upgrade", "doctor")


def connect(user, host, port):
    """A socket belongs to the user who makes it."""
    os.seteuid(pwd.getpwnam(user).pw_uid)
    try:
        made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    finally:
        os.seteuid(0)
    made.settimeout(30)
    made.connect((host, port))
    return made


def ask(user, method, path, port, host="127.0.0.1", **headers):
    connection = HTTPConnection("localhost", port)
    with connect(user, host, port) as connection.sock:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_another_user_sees_the_state_but_no_text_and_changes_nothing(engine):
    engine.script({"content": block(dsml("read", path="private-output"))})
    with Product(engine.url) as product:
        http.post(product.url + CHAT, json=WITH_TOOLS).raise_for_status()
        [capture] = wait_for(lambda: product.get("/api/captures")["captures"])
        port, name = product.admin_port, capture["id"]
        for path in (f"/api/captures/{name}", f"/api/reports/{name}"):
            assert "private-output" in ask("root", "GET", path, port)[1]
            status, text = ask("nobody", "GET", path, port)
            assert status == 403 and "admin_token" in text
        assert "Hello" in ask("root", "GET", f"/api/captures/{name}/request", port)[1]
        assert ask("nobody", "GET", f"/api/captures/{name}/request", port)[0] == 403
        for control in CONTROLS:
            assert ask("nobody", "POST", f"/api/{control}", port)[0] == 403, control
        for path in ("/", "/metrics", "/api/status", "/api/incidents", "/api/captures"):
            status, text = ask("nobody", "GET", path, port)
            assert status == 200 and "private-output" not in text and "Hello" not in text


def test_a_user_who_has_hung_up_is_not_taken_for_root(engine):
    with Product(engine.url) as product:
        product.wait_state("healthy")
        os.kill(serving := product.pid, signal.SIGSTOP)
        try:
            for path in (b"/api/upgrade", b"/api/pause"):
                with connect("nobody", "127.0.0.1", product.admin_port) as gone:
                    gone.sendall(b"POST %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path)
        finally:
            os.kill(serving, signal.SIGCONT)
        product.wait_metric("admin_refusals_total", 2)
        assert product.pid == serving


@pytest.mark.parametrize(
    ("admin", "host"), [("[::1]", "::1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("127.0.0.2", None)]
)
def test_users_are_told_apart_on_every_loopback_address(engine, admin, host):
    port, host = free_port(), host or admin
    product = Product(engine.url, "--admin", f"{admin}:{port}")
    product.admin_at(f"http://{admin}:{port}")
    with product:
        assert ask("nobody", "POST", "/api/pause", port, host)[0] == 403
        assert not product.status()["recovery"]["paused"]
        assert ask("root", "POST", "/api/pause", port, host)[0] == 200


def test_a_token_admits_any_user_and_binds_root_too(engine):
    with Product(engine.url, config={"admin_token": "the-token"}) as product:
        port = product.admin_port
        assert ask("root", "POST", "/api/pause", port)[0] == 401
        assert ask("nobody", "POST", "/api/pause", port, Authorization="Bearer the-token")[0] == 200
