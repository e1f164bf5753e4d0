"""Puts the gateway into Triton's pod, as a second container.

In one pod, Triton can listen on loopback, so no client gets past the gateway whatever the cluster's network policies.
Each gateway also sees just one Triton, and so one release at a time, while replicas switch at different moments.
"""

from __future__ import annotations

from typing import Any

from gen_ensemble.deploy.kubernetes_options import KubernetesOptions

PORT = 8080
# The time that a stopping gateway has for its requests in flight, during which Triton must go on answering.
DRAIN_SECONDS = 30
# Unless it is told otherwise, Triton serves its metrics on the address of its HTTP port.
TRITON_FLAGS = ("--http-address=127.0.0.1", "--grpc-address=127.0.0.1", "--metrics-address=0.0.0.0")
_KEY_VARIABLE = "GEN_ENSEMBLE_API_KEY"
# The gateway is one process, which uses one core. The limit keeps a flood of large bodies from starving Triton.
_RESOURCES = {"requests": {"cpu": "1", "memory": "256Mi"}, "limits": {"memory": "2Gi"}}


def container(
    triton_port: int, lifecycle: dict[str, Any], security: dict[str, Any], options: KubernetesOptions
) -> dict[str, Any]:
    listens = {"tcpSocket": {"port": PORT}, "timeoutSeconds": 5}
    has_pipeline = {"httpGet": {"path": "/healthz", "port": PORT}, "timeoutSeconds": 5}
    gateway: dict[str, Any] = {
        "name": "gateway",
        "image": options.gateway_image,
        "args": ["--url", f"http://127.0.0.1:{triton_port}"],
        "ports": [{"name": "http", "containerPort": PORT, "protocol": "TCP"}],
        "resources": _RESOURCES,
        "startupProbe": listens | {"periodSeconds": 2, "failureThreshold": 60},
        "readinessProbe": has_pipeline | {"periodSeconds": 5, "failureThreshold": 3},
        # /healthz fails while Triton is away, which a restart of the gateway would not cure.
        "livenessProbe": listens | {"periodSeconds": 10, "failureThreshold": 3},
        "lifecycle": lifecycle,
        "securityContext": security | {"readOnlyRootFilesystem": True},
    }
    if options.gateway_secret:
        # The Secret is not optional, since a pod that started without it would answer anyone.
        source = {"secretKeyRef": {"name": options.gateway_secret, "key": _KEY_VARIABLE}}
        gateway["env"] = [{"name": _KEY_VARIABLE, "valueFrom": source}]
    return gateway
