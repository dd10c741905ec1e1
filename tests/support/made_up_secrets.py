"""Secrets in the forms that vendors issue. They are made here, so that no scanner finds them."""

import random
import string

_random = random.Random(0)
ALNUM, HEX = string.ascii_letters + string.digits, "0123456789abcdef"


def chars(count, alphabet=ALNUM):
    return "".join(_random.choices(alphabet, k=count))


TOKENS = {
    "aws id": "AKIA" + chars(16, string.ascii_uppercase + "234567"),
    "anthropic": f"sk-ant-api03-{chars(93)}AA",
    "databricks": "dapi" + chars(32, HEX),
    "deepseek": "sk-" + chars(32, HEX),
    "digitalocean": "dop_v1_" + chars(64, HEX),
    "github": "ghp_" + chars(36),
    "github, fine-grained": f"github_pat_{chars(22)}_{chars(59)}",
    "gitlab": "glpat-" + chars(20),
    "google": "AIza" + chars(35),
    "hugging face": "hf_" + chars(34, string.ascii_letters),
    "jwt": f"eyJ{chars(33)}.eyJ{chars(60)}.{chars(43)}",
    "npm": "npm_" + chars(36),
    "openai": f"sk-proj-{chars(74)}T3BlbkFJ{chars(74)}",
    "pypi": "pypi-AgEIcHlwaS5vcmc" + chars(90),
    "sendgrid": f"SG.{chars(22)}.{chars(43)}",
    "slack": f"xoxb-{chars(12, string.digits)}-{chars(12, string.digits)}-{chars(24)}",
    "stripe": "sk_live_" + chars(24),
}
AWS_SECRET = f"{chars(13)}/{chars(7)}+{chars(18)}"
PEM_LINES = [*(f"{chars(30)}/{chars(20)}+{chars(12)}" for _ in range(25)), chars(14) + "=="]


def pem(kind="RSA PRIVATE KEY", lines=PEM_LINES):
    return "\n".join([f"-----BEGIN {kind}-----", *lines, f"-----END {kind}-----"])
