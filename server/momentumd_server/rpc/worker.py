"""The Worker service, apart from the registrar's calls."""

import time
from collections.abc import Callable

from momentumd_common import __version__, frames, wire
from momentumd_common.deadline import Deadline
from momentumd_common.errors import InvalidArgument
from momentumd_common.layout import Kind
from momentumd_common.layout_codec import decode_manifest, encode_manifest
from momentumd_common.rule_codec import encode_definition
from momentumd_protos.v1 import worker_pb2 as pb
from momentumd_server.cluster import access
from momentumd_server.cluster.handlers import Handler
from momentumd_server.config import TaskConfig
from momentumd_server.metrics.counters import LANES, Counters
from momentumd_server.rpc.transfers import Stream, StreamTransfer, UnaryTransfer
from momentumd_server.runtime.runtime import Runtime


class Worker:
    def __init__(
        self,
        config: TaskConfig,
        incarnation: str,
        runtime: Runtime,
        offer_lanes: Callable[[pb.OfferLanesRequest], pb.LaneOffer],
        counters: Counters,
        stop: Callable[[], None],
        metrics_port: int,
    ) -> None:
        self._metrics_port = metrics_port
        self._config = config
        self._incarnation = incarnation
        self._runtime = runtime
        self._new_offer = offer_lanes
        self._counters = counters
        self._stop = stop
        self._started_s = time.monotonic()

    def handlers(self) -> dict[str, Handler]:
        return {
            "Hello": self._hello,
            "GetTaskStatus": self._status,
            "PrepareRules": self._prepare_rules,
            "Execute": self._execute,
            "ExecuteStream": self._execute_stream,
            "OfferLanes": self._offer_lanes,
            "ReportFallback": self._report_fallback,
            "ShutdownTPU": self._shut_down_tpu,
            "InitializeTPU": self._initialize_tpu,
            "StopTask": self._stop_task,
        }

    async def run_stream(self, stream: Stream, message: bytes | None) -> None:
        while message is not None:
            frame, data = frames.decode_frame(message)
            access.check_request(frame.request)
            await self._runtime.execute(frame.request, StreamTransfer(_transport_of(frame), stream, data))
            del frame, data, message
            message = await stream.next_request()

    async def _execute(self, message: bytes, _: Deadline) -> bytes:
        frame, payload = frames.decode_frame(message)
        access.check_request(frame.request)
        transfer = UnaryTransfer(_transport_of(frame), payload)
        await self._runtime.execute(frame.request, transfer)
        return transfer.answer

    async def _execute_stream(self, stream: Stream, _: Deadline) -> None:
        await self.run_stream(stream, await stream.read())

    async def _hello(self, request: pb.HelloRequest, _: Deadline) -> pb.TaskInfo:
        wire.check_protocol_version(request.protocol_version, "the caller")
        info = self._info()
        if request.want_cluster:
            info.cluster.CopyFrom(self._config.cluster.to_proto())
        return info

    def _info(self) -> pb.TaskInfo:
        inventory = self._runtime.store.inventory
        return pb.TaskInfo(
            task=str(self._config.task),
            address=str(self._config.cluster.tasks[self._config.task]),
            incarnation=self._incarnation,
            protocol_version=wire.PROTOCOL_VERSION,
            release=__version__,
            metrics_port=self._metrics_port,
            rules=[encode_definition(each) for _, each in sorted(self._runtime.store.rules.definitions.items())],
            devices=[
                pb.Device(
                    name=device.name,
                    type=device.type,
                    index=device.index,
                    emulated=device.emulated,
                    memory_limit_bytes=device.ledger.limit_bytes,
                    memory_used_bytes=device.used_bytes,
                    state=device.state.value,
                    description=device.description,
                )
                for device in inventory.devices
            ],
        )

    async def _status(self, request: pb.GetTaskStatusRequest, _: Deadline) -> pb.TaskStatus:
        counters = self._counters
        objects = [
            pb.StoredObject(
                id=each.manifest.id,
                name=each.manifest.name,
                kind=str(each.manifest.spec.kind),
                tasks=len(each.manifest.shards_by_task),
                version=each.version,
                round=self._runtime.rounds.state_of(each) if self._runtime.rounds else None,
                manifest=encode_manifest(each.manifest) if request.want_manifests else None,
                bytes=sum(shard.charged_bytes for shard in each.shards.values()),
                keys=each.keyed.totals() if each.keyed else None,
                updates=each.update_log.updates if each.manifest.spec.kind is Kind.GROUP else (),
            )
            for each in self._runtime.store.objects.values()
            if not each.failure and (not request.only_tensorflows or (each.owner and each.version))
        ]
        return pb.TaskStatus(
            info=self._info(),
            uptime_s=time.monotonic() - self._started_s,
            objects=sorted(objects, key=lambda each: each.name),
            requests={name: counts.outcomes.total() for name, counts in counters.transports.items()},
            open_lanes=counters.open_lanes,
            fallbacks={f"{lane}: {reason}": count for (lane, reason), count in counters.fallbacks.items()},
        )

    async def _prepare_rules(self, request: pb.PrepareRulesRequest, _: Deadline) -> pb.Done:
        store, manifest = self._runtime.store, decode_manifest(request.manifest)
        await store.rules.prepare(manifest, store.devices_for(manifest, request.shards))
        return pb.Done()

    async def _offer_lanes(self, request: pb.OfferLanesRequest, _: Deadline) -> pb.LaneOffer:
        return self._new_offer(request)

    async def _report_fallback(self, request: pb.Fallback, _: Deadline) -> pb.Done:
        if request.lane not in LANES or request.reason not in pb.Fallback.Reason.values():
            raise InvalidArgument("there is no such lane or reason", "BAD_REQUEST")
        self._counters.fallbacks[request.lane, pb.Fallback.Reason.Name(request.reason).lower()] += 1
        return pb.Done()

    async def _shut_down_tpu(self, request: pb.TaskCommand, deadline: Deadline) -> pb.Done:
        await self._runtime.accelerators.shut_down_tpu(deadline.remaining_s())
        return pb.Done()

    async def _initialize_tpu(self, request: pb.TaskCommand, _: Deadline) -> pb.Done:
        await self._runtime.accelerators.initialize_tpu()
        return pb.Done()

    async def _stop_task(self, request: pb.TaskCommand, _: Deadline) -> pb.Done:
        self._stop()
        return pb.Done()


def _transport_of(frame: pb.Frame) -> str:
    return "master" if frame.HasField("route") else "grpc"
