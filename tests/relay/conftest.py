import pytest

from sglang_watchdog.relay import listener
from sglang_watchdog.relay.backends import diverter
from sglang_watchdog.relay.turn import losses


@pytest.fixture
def no_delays(monkeypatch):
    monkeypatch.setattr(losses, "RESEND_DELAY", 0.005)
    monkeypatch.setattr(listener, "SWEEP_INTERVAL", 0.01)
    monkeypatch.setattr(diverter, "TICK", 0.01)
    monkeypatch.setattr(diverter, "IDLE_TICK", 0.01)
