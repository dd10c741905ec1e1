import pytest

from sglang_watchdog.relay.turn import losses


@pytest.fixture(autouse=True)
def no_wait_between_attempts(monkeypatch):
    monkeypatch.setattr(losses, "RESEND_DELAY", 0.0)
