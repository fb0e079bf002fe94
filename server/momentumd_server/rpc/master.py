"""The Master's calls about the cluster as a whole: its tasks and devices, names, and orders to every task."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from momentumd_common import frames, wire
from momentumd_common.deadline import Deadline
from momentumd_common.errors import Error, FailedPrecondition, InvalidArgument, NotFound
from momentumd_common.layout import DEVICE_TYPES_BY_PREFERENCE, Manifest
from momentumd_common.layout_codec import decode_manifest, decode_shards, decode_spec, encode_manifest
from momentumd_common.names import DeviceSpec, parse_short_name
from momentumd_protos.v1 import master_pb2 as pb
from momentumd_protos.v1 import worker_pb2
from momentumd_protos.v1.worker_pb2 import ClaimNameRequest, Device, Done, NameState, TaskCommand
from momentumd_server.cluster import access
from momentumd_server.cluster.fanout import outcomes_of, results_of
from momentumd_server.cluster.handlers import Handler
from momentumd_server.cluster.peers import Peer, Peers
from momentumd_server.cluster.placement import Candidate, place
from momentumd_server.cluster.sessions import Sessions, View
from momentumd_server.cluster.tensorflow_names import TENSORFLOW, tensorflow_variables
from momentumd_server.config import TaskConfig
from momentumd_server.config.settings import Settings
from momentumd_server.devices.lifecycle import State
from momentumd_server.rpc.forwarder import checked_route

log = logging.getLogger(__name__)

_ROLL_CALL_S = 3.0  # For calls that report a silent task instead of waiting for it.
_HELLO = worker_pb2.HelloRequest(protocol_version=wire.PROTOCOL_VERSION)
_TAKES_WORK = (State.READY.value, State.CRASHED.value)  # A crashed process is started again when it is needed.


class Master:
    def __init__(self, config: TaskConfig, sessions: Sessions, peers: Peers, settings: Settings) -> None:
        self._serves_tensorflow = settings.serves_tensorflow
        self._exits_when_idle = settings.idle_exit_s is not None
        self._config = config
        self._sessions = sessions
        self._peers = peers

    def handlers(self) -> dict[str, Handler]:
        return {
            "GetCluster": self._get_cluster,
            "ListDevices": self._list_devices,
            "GetStatus": self._get_status,
            "ListObjects": self._list_objects,
            "ListRules": self._list_rules,
            "Open": self._open,
            "Settle": self._settle,
            "Delete": self._delete,
            "Probe": self._probe,
            "ShutdownTPUSystem": self._shut_down_tpu_system,
            "InitializeTPUSystem": self._initialize_tpu_system,
            "Stop": self._stop,
        }

    async def _get_cluster(self, request: pb.ClusterRequest, deadline: Deadline) -> pb.Members:
        view = await self._sessions.view(request.session, deadline, fresh=True)
        return pb.Members(
            members=map(_member, view.peers.values()),
            protocol_version=wire.PROTOCOL_VERSION,
            exits_when_idle=self._exits_when_idle,
        )

    async def _probe(self, route: worker_pb2.Route, deadline: Deadline) -> Any:
        view = await self._sessions.view(checked_route(route).session, deadline)
        return await self._peers.call_once(view.peer(route.task), "Hello", _HELLO, deadline)

    async def _get_status(self, request: pb.ClusterRequest, deadline: Deadline) -> pb.ClusterStatus:
        peers, brief = self._sessions.tasks(request.session), _roll_call(deadline)
        asked = worker_pb2.GetTaskStatusRequest()
        outcomes = await outcomes_of(self._peers.call_once(peer, "GetTaskStatus", asked, brief) for peer in peers)
        reports = []
        for peer, outcome in zip(peers, outcomes, strict=True):
            if isinstance(outcome, Error):
                reports.append(pb.TaskReport(member=_member(peer), failure=frames.encode_failure(outcome)))
            else:
                _rename(peer, outcome.info.devices)
                reports.append(pb.TaskReport(member=_member(peer), status=outcome))
        return pb.ClusterStatus(tasks=reports)

    # Devices

    async def _list_devices(self, request: pb.ListDevicesRequest, deadline: Deadline) -> pb.ListDevicesResponse:
        wanted = request.device_type.upper()
        if wanted and wanted not in DEVICE_TYPES_BY_PREFERENCE:
            raise InvalidArgument(f"a device type is cpu, gpu or tpu, not {request.device_type!r:.60}", "BAD_DEVICE")
        view = await self._sessions.view(request.session, deadline)
        devices = [device for _, device in await self._devices(view, list(view.peers.values()), deadline)]
        wanted = wanted or min((device.type for device in devices), key=DEVICE_TYPES_BY_PREFERENCE.index, default="")
        return pb.ListDevicesResponse(devices=[device for device in devices if device.type == wanted])

    async def _devices(self, view: View, peers: Sequence[Peer], deadline: Deadline) -> list[tuple[Peer, Device]]:
        infos = await results_of(self._peers.call(peer, "Hello", _HELLO, deadline) for peer in peers)
        found = []
        counts: Counter[str] = Counter()
        for peer, info in zip(peers, infos, strict=True):
            wire.check_protocol_version(info.protocol_version, str(peer))
            _rename(peer, info.devices)
            for device in info.devices:
                if view.shows(peer, device.type, device.index):
                    device.short_name = f"{device.type.lower()}:{counts[device.type]}"
                    counts[device.type] += 1
                    found.append((peer, device))
        return found

    async def _exact_spec(self, view: View, name: str, deadline: Deadline) -> DeviceSpec:
        """Reads any device name. Only a short one needs the whole cluster to answer."""
        short = parse_short_name(name)
        if short is None:
            return DeviceSpec.parse(name)
        for _, device in await self._devices(view, list(view.peers.values()), deadline):
            if parse_short_name(device.short_name) == short:
                return DeviceSpec.parse(device.name)
        raise NotFound(f"the cluster has no device {name}; `momentumd devices` lists those it has", "UNKNOWN_DEVICE")

    async def _candidates(
        self, view: View, spec: DeviceSpec, planned_bytes: Mapping[str, int], deadline: Deadline
    ) -> list[Candidate]:
        """The devices that match: those of the `ps` job, unless it has none that do."""
        peers = [peer for peer in view.peers.values() if spec.matches_task(peer.name)]
        for in_ps in (True, False):
            devices = await self._devices(view, [peer for peer in peers if (peer.name.job == "ps") == in_ps], deadline)
            for _, device in devices:
                device.memory_used_bytes = max(device.memory_used_bytes + planned_bytes.get(device.name, 0), 0)
            matching = [
                (peer, device) for peer, device in devices if spec.matches(peer.name, device.type, device.index)
            ]
            if matching:
                return _as_candidates(matching, devices)
        raise NotFound(f"no device matches {spec}; `momentumd devices` lists those there are", "UNKNOWN_DEVICE")

    # The operator's rules

    async def _list_rules(self, request: pb.ClusterRequest, deadline: Deadline) -> pb.RuleDefinitions:
        view = await self._sessions.view(request.session, deadline)
        info = await self._peers.call(view.registrar, "Hello", _HELLO, deadline)
        return pb.RuleDefinitions(task=str(view.registrar.name), rules=info.rules)

    async def _prepare_rules(self, view: View, manifest: Manifest, deadline: Deadline) -> None:
        """Before the claim: then a refusal leaves no record on any task, and a restore in place has removed nothing."""
        if manifest.spec.custom_rules:
            asked = partial(worker_pb2.PrepareRulesRequest, manifest=encode_manifest(manifest))
            await results_of(
                self._peers.call(view.peer(task), "PrepareRules", asked(shards=shards), deadline)
                for task, shards in manifest.shards_by_task.items()
            )

    # Names

    async def _open(self, request: pb.OpenRequest, deadline: Deadline) -> NameState:
        view = await self._sessions.view(request.session, deadline)
        where = await self._exact_spec(view, request.device, deadline)
        claim = ClaimNameRequest(name=request.name, asker=view.asker(request.session))
        state = NameState(state=NameState.ABSENT)  # A restore does not mind what has the name.
        if not request.restore:
            state = await self._peers.call(view.registrar, "ClaimName", claim, deadline)
        # A busy name may be this caller's own, from a try whose answer was lost.
        if state.state in (NameState.ABSENT, NameState.BUSY) and request.HasField("spec"):
            access.require_writer("create an object")
            manifest = await self._proposal(view, where, request, deadline)
            await self._prepare_rules(view, manifest, deadline)
            claim.MergeFrom(ClaimNameRequest(manifest=encode_manifest(manifest), restore=request.restore))
            state = await self._peers.call(view.registrar, "ClaimName", claim, deadline)
            if state.state == NameState.CLAIMED and self._config.log_placement:
                log.info("placed %s on %s", manifest, ", ".join(_device_names(view, manifest)))
        elif state.state == NameState.ABSENT and self._serves_tensorflow:
            state = await self._find_tensorflows(view, request, deadline)
        if state.state == NameState.READY and request.device:
            _require_on(view, decode_manifest(state.manifest), where)
        return state

    async def _proposal(self, view: View, where: DeviceSpec, request: pb.OpenRequest, deadline: Deadline) -> Manifest:
        spec, shards = decode_spec(request.spec), decode_shards(request.shards if request.restore else [])
        if not shards:
            shards = place(spec, await self._candidates(view, where, request.planned_bytes, deadline))
        return Manifest(request.id, request.name, spec, shards, restored=bool(request.restore))

    async def _find_tensorflows(self, view: View, request: pb.OpenRequest, deadline: Deadline) -> NameState:
        taken = (await self._native_objects(view, request.session, deadline)).manifests if "#" in request.name else []
        for manifest in await tensorflow_variables(self._peers, view, {each.name for each in taken}, deadline):
            if manifest.name == request.name:
                return NameState(state=NameState.READY, manifest=manifest)
        return NameState(state=NameState.ABSENT)

    async def _native_objects(self, view: View, session: worker_pb2.Session, deadline: Deadline) -> Any:
        request = worker_pb2.ListNamesRequest(asker=view.asker(session))
        return await self._peers.call(view.registrar, "ListNames", request, deadline)

    async def _settle(self, request: pb.SettleRequest, deadline: Deadline) -> Any:
        return await self._ask_registrar(request.session, "SettleName", request.claim, deadline)

    async def _delete(self, request: pb.DeleteRequest, deadline: Deadline) -> Any:
        if request.id.startswith(TENSORFLOW):
            raise FailedPrecondition("only TensorFlow can delete a variable that it made", "TENSORFLOW_VARIABLE")
        message = worker_pb2.DeleteNameRequest(name=request.name, id=request.id)
        return await self._ask_registrar(request.session, "DeleteName", message, deadline)

    async def _list_objects(self, request: pb.ClusterRequest, deadline: Deadline) -> Any:
        view = await self._sessions.view(request.session, deadline)
        listed = await self._native_objects(view, request.session, deadline)
        if self._serves_tensorflow:
            taken = {each.name for each in listed.manifests}
            listed.manifests.extend(await tensorflow_variables(self._peers, view, taken, deadline))
        return listed

    async def _ask_registrar(self, session: worker_pb2.Session, method: str, request: Any, deadline: Deadline) -> Any:
        view = await self._sessions.view(session, deadline)
        request.asker.CopyFrom(view.asker(session))
        return await self._peers.call(view.registrar, method, request, deadline)

    # Orders to every task

    async def _shut_down_tpu_system(
        self, request: pb.ShutdownTPUSystemRequest, deadline: Deadline
    ) -> pb.ShutdownTPUSystemResponse:
        reasons = await self._order(self._sessions.tasks(request.session), "ShutdownTPU", deadline)
        return pb.ShutdownTPUSystemResponse(success=not reasons, reasons=reasons)

    async def _initialize_tpu_system(self, request: pb.ClusterRequest, deadline: Deadline) -> Done:
        peers = self._sessions.tasks(request.session)
        await results_of(self._peers.call(peer, "InitializeTPU", TaskCommand(), deadline) for peer in peers)
        return Done()

    async def _stop(self, request: pb.StopRequest, deadline: Deadline) -> pb.StopResponse:
        own = str(self._config.task)
        peers = self._sessions.tasks(request.session) if request.all else [self._sessions.peer_for_key(own)]
        reasons = await self._order([peer for peer in peers if not peer.is_self], "StopTask", deadline)
        reasons |= await self._order([peer for peer in peers if peer.is_self], "StopTask", deadline)
        return pb.StopResponse(
            stopping=[str(each.name) for each in peers if str(each.name) not in reasons], reasons=reasons
        )

    async def _order(self, peers: Sequence[Peer], method: str, deadline: Deadline) -> dict[str, str]:
        """Gives the reason of each task that did not obey. One that is down is not waited for."""

        async def order(peer: Peer) -> None:
            await self._peers.call(peer, "Hello", _HELLO, _roll_call(deadline))
            await self._peers.call_once(peer, method, TaskCommand(), deadline)

        outcomes = await outcomes_of(map(order, peers))
        return {str(peer.name): str(error) for peer, error in zip(peers, outcomes, strict=True) if error}


def _roll_call(deadline: Deadline) -> Deadline:
    return Deadline(min(_ROLL_CALL_S, deadline.remaining_s()))


def _member(peer: Peer) -> pb.Member:
    return pb.Member(
        name=str(peer.name), key=peer.key, address=str(peer.address), own_name=peer.own_name, is_master=peer.is_self
    )


def _rename(peer: Peer, devices: Sequence[Device]) -> None:
    for device in devices:
        device.name = peer.name.device(device.type, device.index)


def _as_candidates(matching: Sequence[tuple[Peer, Device]], devices: Sequence[tuple[Peer, Device]]) -> list[Candidate]:
    """A task's CPUs share one limit, and so split what is free of it."""
    host_used_bytes: Counter[str] = Counter()
    for peer, device in devices:
        host_used_bytes[peer.key] += device.memory_used_bytes if device.type == "CPU" else 0
    sharers = Counter(peer.key for peer, device in matching if device.type == "CPU")
    candidates = []
    for peer, device in matching:
        limit_bytes, used_bytes = device.memory_limit_bytes, device.memory_used_bytes
        free_bytes = (
            (limit_bytes - host_used_bytes[peer.key]) // sharers[peer.key]
            if device.type == "CPU"
            else limit_bytes - used_bytes
        )
        candidates.append(
            Candidate(peer.key, device.type, device.index, used_bytes, max(free_bytes, 0), device.state in _TAKES_WORK)
        )
    return candidates


def _device_names(view: View, manifest: Manifest) -> list[str]:
    return [
        *dict.fromkeys(
            view.peer(each.task).name.device(each.device_type, each.device_index) for each in manifest.shards
        )
    ]


def _require_on(view: View, manifest: Manifest, where: DeviceSpec) -> None:
    if not all(
        where.matches(view.peer(each.task).name, each.device_type, each.device_index) for each in manifest.shards
    ):
        raise InvalidArgument(
            f"{manifest} exists on {', '.join(_device_names(view, manifest))}, not on {where}; "
            "leave `device` out, or delete it",
            "DEVICE_MISMATCH",
        )
