"""What `--metrics-port` serves. The routes run on the HTTP server's threads."""

import logging

from momentumd_protos.names import Address
from momentumd_server.config.security import Security
from momentumd_server.durability.keeper import DiskKeeper
from momentumd_server.monitoring.counters import Counters
from momentumd_server.monitoring.health import Health
from momentumd_server.monitoring.web import WebReply, WebRequest, plain
from momentumd_server.runtime.runtime import Runtime

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, task: str, health: Health, security: Security) -> None:
        self.port = 0
        self._task = task
        self._health = health
        self._security = security
        self._watched: tuple[Runtime, Counters, DiskKeeper | None] | None = None

    def listen(self, address: Address) -> None:
        from momentumd_server.monitoring.http_server import serve_http

        routes = {
            "/healthz": lambda _: _verdict(self._health.why_not_alive()),
            "/readyz": lambda _: _verdict(self._health.why_not_ready()),
            "/metrics": self._metrics,
        }
        self.port = serve_http(address, routes)
        log.info("metrics on http://%s/metrics", Address(address.host, self.port))

    def watch(self, runtime: Runtime, counters: Counters, keeper: DiskKeeper | None) -> None:
        self._watched = runtime, counters, keeper

    def _metrics(self, request: WebRequest) -> WebReply:
        from prometheus_client import generate_latest

        from momentumd_server.monitoring.disk_metrics import DiskCollector
        from momentumd_server.monitoring.metrics import make_registry

        if not self._watched:
            return plain(503, "starting")
        runtime, counters, keeper = self._watched
        registry = make_registry(runtime, counters, *([DiskCollector(keeper)] if keeper else []))
        return WebReply(generate_latest(registry), "text/plain; version=0.0.4; charset=utf-8")


def _verdict(trouble: str | None) -> WebReply:
    return plain(503, trouble) if trouble else plain(200, "ok")
