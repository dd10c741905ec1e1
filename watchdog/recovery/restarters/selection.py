"""Builds the restarter that the settings name."""

from pathlib import Path

from ..settings import RestartSettings
from .base import Restarter
from .command import CommandRestarter
from .docker import DockerRestarter
from .k8s_liveness import LivenessRestarter
from .k8s_pod import PodRestarter
from .systemd import SystemdRestarter
from .webhook import WebhookRestarter


def build_restarter(settings: RestartSettings, log_file: Path) -> Restarter | None:
    if settings.command is not None:
        return CommandRestarter(settings.command, log_file)
    if settings.systemd is not None:
        return SystemdRestarter(settings.systemd)
    if settings.docker is not None:
        return DockerRestarter(settings.docker)
    if settings.webhook is not None:
        return WebhookRestarter(settings.webhook)
    if (kubernetes := settings.kubernetes) is not None:
        return LivenessRestarter() if kubernetes.method == "liveness" else PodRestarter(kubernetes)
    return None
