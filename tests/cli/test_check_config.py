import pytest
import yaml

from support.product import cli


@pytest.mark.parametrize(("secret", "warned"), [("swordfish", True), ("whsec_a2V5", False)])
def test_a_signing_secret_that_libraries_would_misread_gets_a_warning(tmp_path, secret, warned):
    receiver = {"url": "http://127.0.0.1:1", "signing_secret": secret}
    (file := tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"paging": {"receivers": [receiver]}})
    )
    done = cli("check-config", file)
    assert done.returncode == 0 and secret not in done.stdout + done.stderr
    assert ("does not begin with whsec_" in done.stderr) == warned
