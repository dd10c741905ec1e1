"""Secrets are masked wherever they stand, and little else is."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_watchdog.common.masking import mask
from support.made_up_secrets import AWS_SECRET, PEM_LINES, TOKENS, pem

WORD = "hunter2-x9Qz"
PLAIN = [
    "client = OpenAI(api_key=api_key, base_url=url)",
    'api_key = os.environ["OPENAI_API_KEY"]',
    "self.password = password\nsecret=self.settings.secret)",
    "def login(user: str, password: Optional[str] = None, access_token: SecretStr):",
    "Use Bearer authentication. The password: something that you know.",
    "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 keeps the secret out of AWS",
    "https://example.com:8080/a/b?page=2 and git@example.com:team/repo.git",
    'if line == "-----BEGIN PRIVATE KEY-----":\n    return read_private_key_from_lines(lines)',
    "task-runner-configuration-file and hf_hub_download_with_retries(repo)",
    '{"max_tokens": 16000, "session_key": 12345678901234, "password": {"type": "string"}}',
    pem("CERTIFICATE"),
]


def forms(text):
    """As it is, in JSON, and in JSON within JSON, as a call's arguments are in a request."""
    once = json.dumps({"text": text})
    escaped = once.replace("/", "\\/").replace("<", "\\u003c").replace("&", "\\u0026")
    return [text, once, escaped, json.dumps({"arguments": once})]


def assert_masked(text, *secrets):
    for form in forms(text):
        masked = mask(form)
        assert len(masked) == len(form)
        assert [secret for secret in secrets if secret[-10:] in masked] == [], masked
        if form is not text:
            json.loads(masked)


@pytest.mark.parametrize("around", ["{}", "a\n{}\nb", "<p>{}</p>", "f({}, 1)", "密钥{}。", '"{}"'])
def test_vendors_tokens(around):
    for token in TOKENS.values():
        assert_masked(around.format(token), token)


@pytest.mark.parametrize(
    "text",
    [
        "aws_access_key_id = {id}\naws_secret_access_key = {secret}",
        "export AWS_SECRET_ACCESS_KEY={secret}",
        "Access key ID,Secret access key\n{id},{secret}",
        "Log in with {secret} and {id}.",
        '{{"AccessKeyId": "{id}", "SecretAccessKey": "{secret}"}}',
    ],
)
def test_aws_key_pairs(text):
    assert_masked(text.format(id=TOKENS["aws id"], secret=AWS_SECRET), TOKENS["aws id"], AWS_SECRET)


@pytest.mark.parametrize(
    "text",
    [
        *map(pem, ["PRIVATE KEY", "OPENSSH PRIVATE KEY", "PGP PRIVATE KEY BLOCK"]),
        pem(lines=["Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0123", "", *PEM_LINES]),
        pem(lines=PEM_LINES * 8),
        pem().replace("\n", "\r\n"),
        "\n".join(f"{number:6}\t{line}" for number, line in enumerate(pem().splitlines())),
        json.dumps(pem().splitlines(), indent=2),
        pem(lines=PEM_LINES[:-1]).rpartition("\n")[0],
        pem().partition("\n")[2],
    ],
    ids=range(10),
)
def test_the_whole_body_of_a_private_key(text):
    assert_masked(text, *PEM_LINES)


@pytest.mark.parametrize(
    "text",
    [
        "postgres://app:{}@db/main",
        "redis://:{}@cache",
        "https://example.com/?a=1&token={}",
        "DB_PASSWORD={}",
        "password: {}",
        "password = '{}'",
        '{{"api_key": "a {}"}}',
        "Authorization: Bearer {}",
        "Authorization: Basic {}",
        "serve --api-key {}",
        "curl -u me:{} https://example.com",
    ],
)
def test_secrets_that_their_place_gives_away(text):
    assert_masked(text.format(WORD), WORD)


@pytest.mark.parametrize("text", PLAIN)
def test_code_and_prose_stay_readable(text):
    assert [mask(form) for form in forms(text)] == forms(text)


def test_a_secret_is_found_at_any_place_in_a_long_text():
    token = TOKENS["gitlab"]
    assert token[-10:] not in mask(json.dumps(f"é\n{token}\n" * 20_000))


@pytest.mark.parametrize(
    "unit", ["ey-", "curl ", "\\", "A", "password=", "://a:", "-----BEGIN PRIVATE KEY-----", "sk-"]
)
def test_text_that_is_made_to_be_slow_is_finished(unit):
    text = unit * ((1 << 19) // len(unit))
    assert len(mask(text)) == len(text)


_BITS = ["password", "api_key", "=", ": ", '"', "'", "\\", "\n", "é", "/", "&", " ", "://a:", "@"]
_BITS += ["curl -u ", "Bearer ", "12345678", WORD, TOKENS["jwt"], *pem().splitlines()[:2], pem()]
_TEXTS = st.lists(st.sampled_from(_BITS), max_size=8).map("".join)
_VALUES = st.recursive(
    _TEXTS | st.integers() | st.none(), lambda v: st.lists(v) | st.dictionaries(_TEXTS, v)
)


@pytest.mark.slow
@given(_VALUES)
def test_masked_json_stays_valid(value):
    json.loads(mask(json.dumps(value)))
    json.loads(mask(json.dumps(json.dumps(value)).replace("/", "\\/")))
