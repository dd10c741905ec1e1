"""Builds the restart backend that the settings name."""

from pathlib import Path

from ..settings import RestartSettings
from .base import Restarter
from .command import CommandBackend
from .docker import DockerBackend
from .k8s_liveness import LivenessBackend
from .k8s_pod import PodBackend
from .systemd import SystemdBackend
from .webhook import WebhookBackend


def build_backend(settings: RestartSettings, log_file: Path) -> Restarter | None:
    if settings.command is not None:
        return CommandBackend(settings.command, log_file)
    if settings.systemd is not None:
        return SystemdBackend(settings.systemd)
    if settings.docker is not None:
        return DockerBackend(settings.docker)
    if settings.webhook is not None:
        return WebhookBackend(settings.webhook)
    if (kubernetes := settings.kubernetes) is not None:
        return LivenessBackend() if kubernetes.method == "liveness" else PodBackend(kubernetes)
    return None
