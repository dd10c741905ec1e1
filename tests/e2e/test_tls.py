"""Every client of the admin and worker listeners, over TLS."""

import fcntl
import json
import os
import signal
import subprocess

import pytest
import trustme

from support.certificates import Secret
from support.clients import CHAT, WITH_TOOLS, block, dsml, http
from support.hangs import lock_ranks
from support.hosts import QUICK, TOKEN, Hosts, end_group, wait_until_whole
from support.product import COMMAND, Prefixed, Product, cli
from support.receiver import Receiver
from support.waiting import free_port, wait_for

pytestmark = pytest.mark.slow

ADMIN_TOKEN = {"SGLANG_WATCHDOG_ADMIN_TOKEN": "the-admin-token"}


@pytest.fixture
def secret(tmp_path):
    return Secret(tmp_path / "secret")


@pytest.fixture
def hosts():
    with lock_ranks(fcntl.LOCK_SH), Hosts() as made:
        yield made


def secured(product, secret):
    return product.reach_with(verify=secret.trust(), scheme="https")


def node(hosts, rank, secret, **variables):
    env = TOKEN | (secret.variables() if secret else {}) | variables
    product = Prefixed(hosts.command(rank), hosts.ports[rank], config=QUICK, env=env)
    return hosts.enter_context(secured(product, secret) if secret else product)


def test_commands_reach_the_admin_listener(engine, secret):
    leaking = WITH_TOOLS | {"simulate": {"content": block(dsml("read", path="a"))}}
    product = Product(engine.url, config={"tls": secret.settings}, env=ADMIN_TOKEN)
    with secured(product, secret), Product(engine.url) as plain:
        product.wait_state("healthy"), plain.wait_state("healthy")
        assert cli("check-config", product.config_file).stderr == ""
        # On its own host, holder.json says whom to trust.
        for command in "status", "pause", "resume":
            assert product.cli(command, env=ADMIN_TOKEN).returncode == 0
        assert product.admin_url in product.cli("doctor", env=ADMIN_TOKEN).stderr
        answer = http.post(product.url + CHAT, json=leaking).json()
        [capture] = wait_for(lambda: product.get("/api/captures")["captures"])
        assert "Hello" in product.cli("report", capture["id"], "--prompts").stdout
        assert "outcome" in product.cli("audit", answer["id"], "--json", env=ADMIN_TOKEN).stdout

        far = {"XDG_STATE_HOME": str(secret.folder)}
        trusting, address = far | secret.variables("ca", "server_name"), product.admin_url[8:]
        assert cli("status", "--admin", address, env=trusting).returncode == 0
        fleet = cli(
            "status", "--admin", product.admin_url, "--admin", plain.admin_url, env=trusting
        )
        assert fleet.stdout.startswith("Watchdogs: 2 ok.")
        assert "not trusted" in cli("status", "--admin", product.admin_url, env=far).stderr
        assert "if it speaks TLS" in cli("audit", "an-id", "--admin", address, env=far).stderr
        assert "not speak TLS" in cli("pause", "--admin", plain.admin_port, env=trusting).stderr
        assert not plain.status()["recovery"]["paused"]


def test_it_outlives_an_upgrade_and_a_crash_with_bad_files(engine, secret):
    with secured(Product(engine.url, config={"tls": secret.settings}), secret) as product:
        first = product.pid
        assert product.cli("upgrade").returncode == 0
        wait_for(lambda: json.loads(product.cli("status", "--json").stdout)["pid"] != first)
        secret.key.write_text("half")
        assert "holds no private key" in product.cli("upgrade").stderr
        os.kill(product.pid, signal.SIGKILL)
        wait_for(lambda: "was replaced" in product.log())
        wait_for(lambda: product.cli("pause").returncode == 0)
        secret.rotate(trustme.CA())
        assert secured(product, secret).status()["recovery"]["paused"]


def test_an_upgrade_turns_tls_on(engine, secret):
    with Product(engine.url, config={}) as product:
        product.config_file.write_text(json.dumps({"tls": secret.settings}))
        assert (
            "new settings for tls" in product.cli("upgrade", "--config", product.config_file).stdout
        )
        wait_for(lambda: "https:" in (product.state_dir / "holder.json").read_text())
        assert product.cli("pause").returncode == 0
        assert secured(product, secret).status()["recovery"]["paused"]


def test_bad_files_stop_the_start_and_fail_the_check(secret, tmp_path):
    secret.key.unlink()
    (file := tmp_path / "config.yaml").write_text(json.dumps({"tls": secret.settings}))
    for words in (
        ("check-config", file),
        ("serve", "--config", file, "--upstream", f"http://127.0.0.1:{free_port()}"),
        ("worker", "--config", file),
    ):
        done = cli(*words, env=TOKEN)
        assert done.returncode == 2 and f"tls.key: cannot read {secret.key}" in done.stderr


def test_a_page_links_to_https(secret):
    with Receiver() as pager:
        env = secret.variables() | {"SGLANG_WATCHDOG_ADMIN": "127.0.0.1:81"}
        assert cli("test-page", "--webhook", pager.url, env=env).returncode == 0
    assert pager.requests[0].json["runbook"].startswith("https://127.0.0.1:81/runbook")


def test_hosts_restart_together_after_their_issuer_has_changed(hosts, secret):
    head, worker = node(hosts, 0, secret), node(hosts, 1, secret)
    wait_until_whole(head)
    secret.rotate(trustme.CA())
    secured(head, secret), secured(worker, secret)
    (old := hosts.rank(1)).kill()
    head.wait_metric("restarts_total", 1, 60, outcome="recovered")
    assert hosts.rank(1) != old and worker.get("/api/status")["worker"]["joined"]


@pytest.mark.parametrize(
    ("fault", "on_head", "on_worker"),
    [
        ("plain worker", "spoke plain HTTP", "if it speaks TLS"),
        ("plain head", "spoke TLS", "does not speak TLS"),
        ("another issuer", "did not finish the TLS handshake", "not trusted"),
        ("another name", "for another name", "did not finish the TLS handshake"),
    ],
)
def test_both_hosts_say_what_does_not_fit(hosts, secret, tmp_path, fault, on_head, on_worker):
    other = {
        "plain worker": None,
        "plain head": secret,
        "another issuer": Secret(tmp_path / "issuer"),
        "another name": Secret(tmp_path / "name", secret.authority, "other.test"),
    }[fault]
    head, worker = node(hosts, 0, None if other is secret else secret), node(hosts, 1, other)
    wait_for(lambda: on_head in head.cli("status").stdout)
    wait_for(lambda: on_worker in worker.get("/api/status")["worker"]["summary"])


def test_a_worker_on_its_own_is_asked_over_tls_however_it_is_listed(hosts, secret):
    command = [*COMMAND, "worker", "--listen", str(port := free_port())]
    env = os.environ | TOKEN | secret.variables("cert", "key")
    hosts.callback(end_group, subprocess.Popen(command, env=env, process_group=0))
    hosts.bare(0), hosts.bare(1)
    config = {"workers": [f"http://127.0.0.1:{port}"]}
    env = TOKEN | secret.variables("ca", "server_name")
    head = hosts.enter_context(
        Product(f"http://127.0.0.1:{hosts.ports[0]}", config=config, env=env)
    )
    wait_until_whole(head)
    assert head.cli("status", env=env).returncode == 0
    secret.rotate(secret.authority, "other.test")
    wait_for(lambda: "for another name" in head.cli("status", env=env).stdout)
