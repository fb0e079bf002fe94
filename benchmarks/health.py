"""How soon the daemon answers health checks while it is busy with dense steps."""

import statistics
import time

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.daemon import Daemon
from benchmarks.processes import Remote
from benchmarks.rounds import Driver
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import DENSE, WrongResult

INTERVAL_S = 0.01
CHECK_TIMEOUT_S = 30


def measure(system: str, *, quick: bool) -> dict[str, float]:
    duration_s = 1.0 if quick else 3.0
    with (
        Daemon() as daemon,
        Remote(Driver, SYSTEMS[system], DENSE, {"target": daemon.address}) as driver,
        grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        _timed_check_ms(health)  # Connects.
        driver.call("run", 0)
        driver.submit("run", duration_s)
        times_ms = []
        end_s = time.monotonic() + duration_s
        while time.monotonic() < end_s:
            times_ms.append(_timed_check_ms(health))
            time.sleep(INTERVAL_S)
        driver.result()
        driver.call("check")
    return {"median_ms": statistics.median(times_ms), "max_ms": max(times_ms)}


def _timed_check_ms(health: health_pb2_grpc.HealthStub) -> float:
    started_s = time.perf_counter()
    reply = health.Check(health_pb2.HealthCheckRequest(), timeout=CHECK_TIMEOUT_S)
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise WrongResult(f"the daemon's health is {reply}")
    return (time.perf_counter() - started_s) * 1e3
