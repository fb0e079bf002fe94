"""Every RPC, kind of op and lane, with each kind of token."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

import momentumd as md
from momentumd_common import wire
from momentumd_common.regions import Region
from momentumd_common.tensor_codec import encode_tensor
from momentumd_protos.v1 import master_pb2, worker_pb2
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_protos.v1.rounds_pb2 import RoundOp
from tests.security.callers import DOORS, LANES, Caller, read_of, task_behind
from tests.support import PS_1, TRANSPORTS, refused
from tests.support.arrays import SUBTRACT, assert_same, ones
from tests.support.lanes import RawLane, dense_update, span

# Written apart from the daemon's own list, so that a new RPC needs a decision in both.
FOR_READERS = {
    *("Hello", "GetTaskStatus", "OfferLanes", "ReportFallback", "ListNames", "ListBackupParts", "ReadBackupPart"),
    *("GetCluster", "ListDevices", "GetStatus", "ListObjects", "Probe", "ListBackups", "ReadBackup"),
    *("ReadVariable", "Gather", "Attend", "Freeze", "ListRules"),
}
FOR_READERS_WHO_ONLY_READ = {"Execute", "ExecuteStream", "Forward", "ForwardStream", "Open", "Step"}
FOR_WRITERS = {
    *("CreateVariable", "AssignVariable", "ResourceApplyMomentum", "ResourceSparseApplyMomentum", "CreateGroup"),
    *("CreateTable", "PushRows", "Delete", "Settle", "ClaimName", "SettleName", "DeleteName"),
    *("ShutdownTPUSystem", "InitializeTPUSystem", "ShutdownTPU", "InitializeTPU", "Stop", "StopTask"),
    *("Save", "DeleteBackup", "SaveCluster", "DeleteBackupParts", "UploadBackupPart", "CallRoll"),
    *("FreezeObject", "Cut", "MoveRound", "CopyNames", "RecallNames", "PrepareRules"),
}
READING_KINDS, READING_ROUND_ACTIONS = {"READ"}, {"LOOK"}

RPCS = [
    method.name
    for file in (master_pb2.DESCRIPTOR, worker_pb2.DESCRIPTOR)
    for service in file.services_by_name.values()
    for method in service.methods
]
REFUSALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNAVAILABLE", "UNIMPLEMENTED", "INTERNAL")


@pytest.fixture(params=["token_cluster", "tls_cluster"])
def caller(request, keys):
    target = request.getfixturevalue(request.param).target
    return lambda token=None, **more: Caller(target, token, keys.trust if "tls" in request.param else None, **more)


@pytest.fixture(scope="module")
def writer(token_cluster, keys):
    with md.connect(token_cluster.target, token=keys.writer) as client:
        yield client


def group_behind(door, writer, name, reader):
    group = writer.parameters(name, {"w": ones(4)}, rule=SUBTRACT, device=task_behind(door))
    return group, reader.call("Open", name=name).manifest


def test_every_rpc_is_classified_once():
    assert sorted([*FOR_READERS, *FOR_READERS_WHO_ONLY_READ, *FOR_WRITERS]) == sorted(RPCS) == sorted(wire.METHODS)


def test_every_rpc_refuses_a_missing_or_wrong_token(caller, keys):
    wrong = ["not-the-token", keys.writer[:-1], keys.writer + "x", keys.writer.swapcase(), f"{keys.writer} x"]
    headers = dict.fromkeys([None, "", keys.writer, f"Basic {keys.writer}"], "NO_TOKEN")
    for header, reason in (headers | {f"Bearer {each}": "BAD_TOKEN" for each in [*wrong, ""]}).items():
        with caller(header=header and header.strip()) as stranger:
            assert {rpc: stranger.outcome(rpc) for rpc in RPCS} == dict.fromkeys(RPCS, ("UNAUTHENTICATED", reason))


def test_a_reader_is_refused_exactly_the_rpcs_that_write(caller, keys):
    with caller(keys.reader) as reader:
        outcomes = {rpc: reader.outcome(rpc) for rpc in RPCS}
    found = {rpc: outcome for rpc, outcome in outcomes.items() if outcome[0] in REFUSALS}
    assert found == dict.fromkeys(FOR_WRITERS, ("PERMISSION_DENIED", "READ_ONLY"))


def test_a_writer_is_let_into_every_rpc(caller, keys):
    with caller(keys.writer) as writer:
        # A message that cannot be parsed gets past the check of the token, and stops nothing.
        outcomes = {rpc: writer.outcome(rpc, b"\xff" if rpc.startswith("Stop") else b"") for rpc in RPCS}
    assert {rpc: outcome for rpc, outcome in outcomes.items() if outcome[0] in REFUSALS} == {}


@pytest.mark.parametrize("door", DOORS + LANES)
def test_a_reader_can_read_and_run_no_other_kind_of_op(door, token_cluster, keys, writer, name):
    with Caller(token_cluster.target, keys.reader) as reader:
        group, manifest = group_behind(door, writer, name, reader)
        read = read_of(manifest.id)
        kinds = [{"kind": kind} for kind in [*Op.Kind.keys(), 99] if kind not in {*READING_KINDS, "ROUND"}]
        actions = [action for action in [*RoundOp.Action.keys(), 99] if action not in READING_ROUND_ACTIONS]
        for asked in [*kinds, *({"kind": "ROUND", "round": {"action": action}} for action in actions)]:
            op = Op(**asked, object_id=manifest.id, manifest=manifest, writes=[span(4)])
            for ops in ([op], [*read.ops, op]):
                with reader.door(door) as run:
                    assert run(read) == "OK"
                    assert run(Request(ops=ops, payload_bytes=16)) == "PERMISSION_DENIED"
        with reader.door(door) as run:
            disguised = Op(kind=Op.READ, object_id=manifest.id, writes=[span(4)])
            assert run(Request(ops=[disguised], payload_bytes=16)) == "INVALID_ARGUMENT"
    assert_same(group.pull()["w"], ones(4))
    assert group.version == 0


@pytest.mark.parametrize("door", DOORS + LANES)
def test_a_writer_can_update(door, token_cluster, keys, writer, name):
    with Caller(token_cluster.target, keys.writer) as caller, caller.door(door) as run:
        group, manifest = group_behind(door, writer, name, caller)
        assert run(dense_update(manifest.id, 4)) == "OK"
    assert group.pull().version == 1


@pytest.mark.parametrize("lane", LANES)
def test_under_tls_a_lane_has_the_rights_of_its_token(lane, tls_cluster, keys, connect, name):
    client = connect(tls_cluster.target, token=keys.writer, tls=keys.trust)
    group = client.parameters(name, {"w": ones(4)}, rule=SUBTRACT, device=task_behind(lane))
    for token, outcome in ((keys.reader, "PERMISSION_DENIED"), (keys.writer, "OK")):
        with Caller(tls_cluster.target, token, keys.trust) as caller, caller.door(lane) as run:
            object_id = caller.call("Open", name=name).manifest.id
            assert (run(read_of(object_id)), run(dense_update(object_id, 4))) == ("OK", outcome)
    assert group.pull().version == 1


def test_a_reader_can_step_without_gradients_and_open_without_creating(token_cluster, keys, writer, name):
    writer.parameters(name, {"w": ones(4)}, rule=SUBTRACT, device=PS_1)
    step = master_pb2.StepRequest(name=name, grads={"w": encode_tensor(ones(4))})
    with Caller(token_cluster.target, keys.reader) as reader:
        spec = reader.call("Open", name=name).manifest.spec
        assert reader.outcome("Step", step.SerializeToString()) == ("PERMISSION_DENIED", "READ_ONLY")
        for asked in ({"name": f"{name}/new"}, {"name": name, "restore": "one"}):
            opening = master_pb2.OpenRequest(spec=spec, id="new", **asked)
            assert reader.outcome("Open", opening.SerializeToString()) == ("PERMISSION_DENIED", "READ_ONLY")
        assert reader.call("Step", name=name).version == 0


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_reading_client_reads_everything_and_changes_nothing(transport, token_cluster, keys, writer, connect, name):
    writer.variable(name, ones(4), device=PS_1)
    writer.parameters(f"{name}/group", {"w": ones(4)}, rule=SUBTRACT)
    writer.table(f"{name}/table", init=ones((4, 2)), rule=SUBTRACT)
    reader = connect(token_cluster.target, token=keys / "read-token", transport=transport)
    variable, group, table = reader.variable(name), reader.parameters(f"{name}/group"), reader.table(f"{name}/table")
    for change in (
        lambda: variable.assign(2 * ones(4)),
        lambda: group.step({"w": ones(4)}),
        lambda: table.push([0, 1], ones((2, 2))),
        lambda: reader.variable(f"{name}/new", ones(1)),
        lambda: reader.delete(name),
    ):
        with refused(md.PermissionDenied, "READ_ONLY"):
            change()
    assert_same(variable.read(), ones(4))
    assert_same(group.pull()["w"], ones(4))
    assert_same(table.gather([0, 1]), ones((2, 2)))


def test_a_reader_can_look_at_a_round_but_not_join_it(token_cluster, keys, writer, connect, name):
    writer.parameters(name, {"w": ones(4)}, rule=SUBTRACT, rounds=md.Rounds(1))
    group = connect(token_cluster.target, token=keys.reader).parameters(name)
    for change in (lambda: group.step({"w": ones(4)}), lambda: group.configure(rule=md.Momentum(lr=2))):
        with refused(md.PermissionDenied, "READ_ONLY"):
            change()
    assert (group.round().version, list(group.round().arrived)) == (0, [])


@pytest.mark.parametrize("lane", LANES)
def test_a_lane_opens_only_for_an_unused_ticket_of_its_own_task(lane, token_cluster, keys):
    region = Region(64)
    fd = region.fd if lane == "shm" else None
    first, second = (Caller(address, keys.writer) for address in token_cluster.addresses["ps"])
    with first, second:
        offer, others = first.call("OfferLanes"), second.call("OfferLanes")
    with RawLane(offer, lane) as opened:
        assert not opened.open(offer.ticket, fd).HasField("failure")
    for ticket in (b"", bytes(32), keys.writer.encode(), others.ticket, offer.ticket):
        with RawLane(offer, lane) as opened:
            assert opened.open(ticket, fd).failure.reason == "BAD_TICKET"
    with RawLane(offer, lane) as opened:
        opened.send(read_of("anything"))
        assert opened.reply().failure.reason == "BAD_MESSAGE"


def test_a_reader_cannot_have_the_writers_token_sent_to_its_own_port(token_cluster, keys, daemons):
    heard, address = [], daemons.address()

    class Listener(grpc.GenericRpcHandler):
        def service(self, details):
            heard.extend(value for _, value in details.invocation_metadata)

    with ThreadPoolExecutor(1) as threads, Caller(token_cluster.target, keys.reader) as reader:
        server = grpc.server(threads, [Listener()])
        server.add_insecure_port(address)
        server.start()
        try:
            with suppress(grpc.RpcError):
                reader.call("GetCluster", session={"cluster_def": {"job": [{"name": "ps", "tasks": {0: address}}]}})
        finally:
            server.stop(None).wait()
    assert f"Bearer {keys.writer}" not in heard
