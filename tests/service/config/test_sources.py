import re

import pytest

from sglang_watchdog.common.errors import UserError
from sglang_watchdog.service.config.sources import Sources, load_admin, load_config

CLEAN = "upstream: http://127.0.0.1:1\nmode: repair\nhealth:\n  wedged_after: 30s\n"


def load(tmp_path, data, **flags):
    path = tmp_path / "c.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(path, flags)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    assert load(tmp_path, CLEAN).health.wedged_after == 30
    monkeypatch.setenv("SGLANG_WATCHDOG_HEALTH__WEDGED_AFTER", "40s")
    assert load(tmp_path, CLEAN).health.wedged_after == 40
    assert load(tmp_path, CLEAN, wedged_after="1m").health.wedged_after == 60


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("mode: repair", "Mode: Repair").replace(
            "wedged_after: 30s", "Wedged-After: 30 S"
        ),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "health:\n  wedge_after: 3s",
            ":2: health.wedge_after: unknown key; did you mean wedged_after?",
        ),
        ("health:\n  wedged_after: soon", "'soon' is not a duration"),
        ("mode: [", "c.yaml:1: not valid YAML"),
        ("mode: observe\nmode: repair", ":2: mode is given twice"),
        ("mode: Fix", ":1: mode: input should be 'observe' or 'repair'"),
        ("upstream: http://127.0.0.1:1/v1", "give only http://127.0.0.1:1"),
        ("upstream: http://localhost:30080", "listen and upstream are both port 30080"),
        ("api_key: {file: /no/such/file}", "cannot read /no/such/file"),
        ("restart: {command: a, docker: {container: c}}", "give one way to restart"),
        ("engines: [{name: a}, {name: a}]", "two engines are named a"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, text, said):
    with pytest.raises(UserError) as raised:
        load(tmp_path, text)
    assert said in str(raised.value) and "\n" not in str(raised.value)


def test_an_error_never_repeats_a_secret(tmp_path):
    with pytest.raises(UserError) as raised:
        load(tmp_path, "webhook: htp://host/secret-path")
    assert "secret-path" not in str(raised.value)


def test_run_reads_the_port_and_the_key_from_the_command():
    (engine,) = Sources(None, {}, ("python", "--port", "31000", "--api-key=sesame")).load().engines
    assert (engine.upstream, engine.api_key.get_secret_value()) == (
        "http://127.0.0.1:31000",
        "sesame",
    )


@pytest.mark.parametrize("name", ["env", "file", "zone"])
def test_a_label_from_the_environment_joins_those_of_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setenv(f"SGLANG_WATCHDOG_PAGING__LABELS__{name.upper()}", "prod")
    paging = load(tmp_path, "paging: {labels: {team: ml, cluster: a}}").paging
    assert paging.labels == {"team": "ml", "cluster": "a", name: "prod"}


def test_labels_given_as_json_join_those_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WATCHDOG_PAGING", '{"labels": {"env": "prod", "file": "f"}}')
    paging = load(tmp_path, "paging: {timeout: 3s, labels: {team: ml, env: dev}}").paging
    assert (paging.timeout, paging.labels) == (3, {"team": "ml", "env": "prod", "file": "f"})


def test_headers_may_be_named_env_and_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "sesame")
    text = (
        "paging: {receivers: [{url: 'http://127.0.0.1:1', headers: {env: a, file: {env: SECRET}}}]}"
    )
    (receiver,) = load(tmp_path, text).paging.receivers
    headers = {name: value.get_secret_value() for name, value in receiver.headers.items()}
    assert headers == {"env": "a", "file": "sesame"}


@pytest.mark.parametrize("lower", ["old", "{file: /no/such/file}", "{env: UNSET}"])
@pytest.mark.parametrize("source", ["ENV", "FILE"])
def test_a_secrets_reference_replaces_that_of_a_lower_layer(tmp_path, monkeypatch, lower, source):
    url = "http://127.0.0.1:1/new"
    (tmp_path / "secret").write_text(url)
    monkeypatch.setenv("SECRET", url)
    reference = "SECRET" if source == "ENV" else str(tmp_path / "secret")
    for key in ("ADMIN_TOKEN", "API_KEY", "PAGING__HEARTBEAT_URL", "RESTART__WEBHOOK__URL"):
        monkeypatch.setenv(f"SGLANG_WATCHDOG_{key}__{source}", reference)
    config = load(
        tmp_path,
        f"admin_token: {lower}\napi_key: {lower}\npaging: {{heartbeat_url: {lower}}}\n"
        f"restart: {{webhook: {{url: {lower}, token: kept}}}}",
    )
    (engine,) = config.engines
    hook = engine.restart.webhook
    secrets = (
        config.admin_token,
        engine.api_key,
        config.paging.heartbeat_url,
        hook.url,
        hook.token,
    )
    assert [secret.get_secret_value() for secret in secrets] == [url] * 4 + ["kept"]
    assert load_admin(tmp_path / "c.yaml", None).admin_token.get_secret_value() == url


CHOICES = """
mode: <repair>
log_level: <debug>
role: <prefill>
restart: {kubernetes: {method: <delete_pod>}}
recovery: {spike_remedies: [<flush_cache>, <restart>]}
paging:
  severities: {<down>: <info>}
  receivers: [{type: <slack>, url: 'http://127.0.0.1:1', kinds: [<wedge>], min_severity: <error>}]
"""


def test_every_choice_is_read_in_any_case(tmp_path):
    upper = re.sub(r"<(\w+)>", lambda choice: f"' {choice[1].upper()} '", CHOICES)
    assert load(tmp_path, upper) == load(tmp_path, re.sub("[<>]", "", CHOICES))


def test_text_that_is_not_a_choice_keeps_its_case(tmp_path):
    config = load(
        tmp_path, "name: Big\npaging: {labels: {Team: ML}}\ninspection: {markers: [<End>]}"
    )
    assert (config.engines[0].name, config.paging.labels) == ("Big", {"Team": "ML"})
    assert config.inspection.markers == ("<End>",)
