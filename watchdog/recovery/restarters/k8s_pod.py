"""Delete the engine's pod through the Kubernetes API, so that its controller makes a new one."""

import asyncio
import os
import socket
import ssl
from typing import Any

from ...common.http import Reply
from ..errors import RestartError
from ..policy import SupervisorStatus
from ..replacement import Replacement
from ..settings import KubernetesSettings
from .base import Restarter, Supervision
from .http import call, error_message

_CALL_TIMEOUT = 10.0
_GRANT = "Bind the service account to a Role with the verbs get and delete on this pod."


class PodRestarter(Restarter):
    name = "kubernetes_delete_pod"
    is_hook = True

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._pod = settings.pod or os.environ.get("POD_NAME") or socket.gethostname()

    async def restart(self, replacement: Replacement) -> str:
        await self._delete(dry_run=False)
        return f"deleted the pod {self._pod}"

    async def check(self) -> str:
        await self._delete(dry_run=True)
        return f"the API server allows deleting the pod {self._pod}"

    async def supervision(self) -> Supervision:
        pod = await self._get()
        containers = pod.get("status", {}).get("containerStatuses", [])
        launches = sum(container.get("restartCount", 0) for container in containers)
        instance = f"{pod['metadata']['uid']}/{launches}"
        waiting = any("waiting" in container.get("state", {}) for container in containers)
        if waiting or "deletionTimestamp" in pod["metadata"]:
            return Supervision(SupervisorStatus.RESTARTING)
        return Supervision(SupervisorStatus.RUNNING, instance)

    async def _get(self) -> dict[str, Any]:
        reply = await self._call("GET")
        if not reply.ok or "metadata" not in reply.document:
            raise self._refusal("read", reply)
        return reply.document

    async def _delete(self, *, dry_run: bool) -> None:
        metadata = (await self._get())["metadata"]
        if not any(owner.get("controller") for owner in metadata.get("ownerReferences", [])):
            raise RestartError(
                f"the pod {self._pod} has no controller, so nothing would replace it",
                fix="Run it under a StatefulSet or Deployment, or use the liveness method.",
            )
        options = {
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            # 0 would be a forced deletion: the new pod could start while the old holds the GPUs.
            "gracePeriodSeconds": 1,
            "preconditions": {"uid": metadata["uid"]},
            "dryRun": ["All"] if dry_run else [],
        }
        if not (reply := await self._call("DELETE", options)).ok:
            raise self._refusal("delete", reply)

    def _refusal(self, verb: str, reply: Reply) -> RestartError:
        fix = _GRANT if reply.status in (401, 403) else "Check restart.kubernetes.pod."
        return RestartError(f"cannot {verb} the pod {self._pod}: {error_message(reply)}", fix=fix)

    async def _call(self, method: str, body: dict[str, Any] | None = None) -> Reply:
        server = self._server()
        try:
            token, namespace, tls = await asyncio.to_thread(self._credentials)
        except OSError as error:
            raise RestartError(
                f"cannot read the service account in {self._settings.service_account_dir}: "
                f"{error.strerror}",
                fix="Set automountServiceAccountToken: true on the pod.",
            ) from None
        return await call(
            "the Kubernetes API server",
            method,
            f"{server}/api/v1/namespaces/{namespace}/pods/{self._pod}",
            timeout=_CALL_TIMEOUT,
            body=body,
            token=token,
            tls=tls,
        )

    def _server(self) -> str:
        if self._settings.api_server:
            return self._settings.api_server.rstrip("/")
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise RestartError(
                "the watchdog is not in a Kubernetes pod", fix="Set restart.kubernetes.api_server."
            )
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"

    def _credentials(self) -> tuple[str, str, ssl.SSLContext]:
        """They are read again for each call, because the kubelet rotates the token."""
        account = self._settings.service_account_dir
        return (
            (account / "token").read_text().strip(),
            self._settings.namespace or (account / "namespace").read_text().strip(),
            ssl.create_default_context(cafile=account / "ca.crt"),
        )
