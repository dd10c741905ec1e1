"""Certificates in a folder that is laid out and changed as the kubelet does with a Secret."""

import ssl
import tempfile
from pathlib import Path

import trustme

NAME = "watchdog.test"


class Secret:
    def __init__(self, folder, authority=None, name=NAME, **options):
        self.folder, self.authority = folder, authority or trustme.CA()
        folder.mkdir()
        self.cert, self.key, self.ca = (folder / each for each in ("tls.crt", "tls.key", "ca.crt"))
        for path in self.cert, self.key, self.ca:
            path.symlink_to(f"..data/{path.name}")
        self.rotate(self.authority, name, **options)

    def rotate(self, authority, name=NAME, **options):
        self.authority, issued = authority, authority.issue_cert(name, **options)
        version = Path(tempfile.mkdtemp(dir=self.folder))
        issued.cert_chain_pems[0].write_to_path(version / self.cert.name)
        issued.private_key_pem.write_to_path(version / self.key.name)
        authority.cert_pem.write_to_path(version / self.ca.name)
        (self.folder / "..new").symlink_to(version)
        (self.folder / "..new").replace(self.folder / "..data")

    @property
    def settings(self):
        files = {"cert": self.cert, "key": self.key, "ca": self.ca}
        return {name: str(path) for name, path in files.items()} | {"server_name": NAME}

    def variables(self, *names):
        chosen = {name: self.settings[name] for name in names or self.settings}
        return {f"SGLANG_WATCHDOG_TLS__{name.upper()}": value for name, value in chosen.items()}

    def trust(self):
        """For a test's own client, which asks at an address and so checks only the issuer."""
        context = ssl.create_default_context(cafile=self.ca)
        context.check_hostname = False
        return context
