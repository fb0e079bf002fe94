"""The daemon that is fuzzed: real objects on it, valid requests for them, and the checks of its health."""

import itertools
import re
from contextlib import suppress

import numpy as np
import psutil

import momentumd as md
from momentumd_common import wire
from momentumd_common.codecs import ANSWER_CODECS, GRADIENT_CODECS
from momentumd_common.tensor_codec import encode_tensor
from momentumd_protos.v1.request_pb2 import Op, Request, Span
from momentumd_protos.v1.rounds_pb2 import RoundOp
from momentumd_protos.v1.worker_pb2 import Frame
from tests.fuzz.mutations import addresses_in
from tests.support import PS_0, memfds_of, wait_until
from tests.support.arrays import MOMENTUM, ones, ramp
from tests.support.daemons import metric, rpc
from tests.support.lanes import span

_RULES = [MOMENTUM, MOMENTUM, MOMENTUM, MOMENTUM, md.Adam(0.1), md.Adagrad(0.1), md.Average()]
_TABLE_RULES = [MOMENTUM, md.RowWiseAdagrad(0.1), md.Ftrl(0.1)]
_WITNESS = ramp(50, 7)
_SMALL = ["--memory-limit", "64MiB", "--max-request", "16MiB", "--max-in-flight", "16MiB"]
_BRISK = ["--lease", "5", "--snapshot-interval", "20"]
# Pools start their threads when they are first needed, and a journal may have a second file open.
_SPARE_THREADS, _SPARE_DESCRIPTORS = 12, 4


def payload_bytes(request, row_elements=4):
    """What the spans add up to, if they are float32."""
    total = 0
    for op in request.ops:
        row_bytes = 0 if op.kind in (Op.REMOVE, Op.EXPIRE) else 4 * row_elements if op.by_rows else 4
        if not op.HasField("fill"):
            total += sum((each.bags if op.by_rows and each.bags else each.count) * row_bytes for each in op.writes)
        for each in [*op.writes, *op.reads] if op.by_rows else ():
            total += 8 * each.count + 4 * each.bags + 4 * each.count * (each.is_weighted and each.bags > 0)
    return min(total, 2**64 - 1)


class Target:
    def __init__(self, daemons, folder, campaign):
        self.address, self.closed_address = daemons.address(), daemons.address()
        self._daemons, self._campaign = daemons, campaign
        self._flags = ["--listen", self.address, "--state-dir", folder / "state", "--metrics-port", 0, *_SMALL, *_BRISK]
        self._generations = itertools.count()
        self.process = daemons.serve(*self._flags)
        with md.connect(self.address, transport="grpc") as client:
            client.variable("witness", _WITNESS)
        self._witness_id = rpc(self.address, "Open", name="witness").manifest.id
        self.renew()
        self._threads, self._descriptors = self._usage()

    def may_send(self, message):
        """A daemon dials the addresses that it is told of, so it hears only of those that this test holds."""
        return addresses_in(message) <= {self.address, self.closed_address}

    def renew(self):
        """Replaces whatever the last cases left of the objects."""
        for backup in {part.name for part in rpc(self.address, "ListBackups").parts}:
            rpc(self.address, "DeleteBackup", name=backup)
        wait_until(self._delete_names, timeout_s=60)
        for stored in rpc(self.address, "GetTaskStatus").objects:
            if stored.id != self._witness_id:
                rpc(self.address, "Execute", request=Request(ops=[Op(kind=Op.DROP, object_id=stored.id)]))
        generation = next(self._generations)
        self.names = {
            each: f"{each}-{generation}"
            for each in ("var", "accum", "group", "table", "keyed", "rounds", "free", "backup")
        }
        with md.connect(self.address, transport="grpc") as client:
            for each in ("var", "accum"):
                client.variable(self.names[each], ones((6, 4)))
            tensors = {"w": ones((5, 4)), "b": ones(4)}
            rounds = md.Rounds(
                1 + generation % 2, timeout_s=1, max_lateness=generation % 3, clip_each=generation % 5 or None
            )
            compression = list(GRADIENT_CODECS)[generation % 3]
            client.parameters(self.names["group"], tensors, rule=_RULES[generation % len(_RULES)])
            client.parameters(self.names["rounds"], tensors, rule=MOMENTUM, rounds=rounds, compression=compression)
            client.table(self.names["table"], 6, 4, rule=_TABLE_RULES[generation % 3])
            bounds = {"max_rows": 5, "admit_after": 1 + generation % 2, "expire_after_s": 1}
            storage = [None, "float16"][generation // 2 % 2]
            keyed = client.table(
                self.names["keyed"],
                dim=4,
                keys="int64",
                rule=_TABLE_RULES[generation % 3],
                storage_dtype=storage,
                **bounds,
            )
            keyed.assign(np.arange(4), ones((4, 4)))
            client.save(self.names["backup"])
        self.manifests = {
            each: rpc(self.address, "Open", name=self.names[each]).manifest
            for each in ("var", "accum", "group", "table", "keyed", "rounds")
        }
        (part,) = rpc(self.address, "ListBackups", name=self.names["backup"]).parts
        names, keys = list(self.names.values()), [PS_0] * 8 + [self.address, self.closed_address]
        self.known = {
            "id": [*(each.id for each in self.manifests.values()), f"new-{generation}"],
            "file": [part.file],
            "tasks": [self.address, self.address, self.closed_address],
            **dict.fromkeys(["name", "var", "accum"], names),
            **dict.fromkeys(["task", "holder", "key"], keys),
        }
        self.requests = list(self._valid_requests())

    def _delete_names(self):
        """Says whether there were none. A name goes at once, but the call waits for shards at the closed address."""
        names = [each.name for each in rpc(self.address, "ListNames").manifests if each.id != self._witness_id]
        for name in names:
            with suppress(md.Error):
                rpc(self.address, "Delete", timeout_s=0.5, name=name)
        return not names

    def _new_manifest(self, like):
        manifest = type(like)()
        manifest.CopyFrom(like)
        manifest.id, manifest.name = self.known["id"][-1], self.names["free"]
        return manifest

    def _valid_requests(self):
        """Every kind of op on every kind of object; not all of them make sense."""
        raw = {"accum_id": self.manifests["accum"].id, "lr": 0.1, "momentum": 0.9}
        for role in ("var", "group", "keyed", "table"):
            manifest = self.manifests[role]
            yield Request(ops=[Op(kind=Op.CREATE, manifest=self._new_manifest(manifest), writes=[Span()])])
            for kind, by_rows in itertools.product(Op.Kind.values(), [False, True][: 1 if role == "group" else 2]):
                spans = [span(3 if by_rows else 24)]
                op = Op(kind=kind, object_id=manifest.id, by_rows=by_rows, reads=spans, raw=raw)
                op.writes.extend([] if kind == Op.READ else spans)
                if kind not in (Op.CREATE, Op.DROP, Op.CONFIGURE, Op.STAGE, Op.ROUND):
                    yield Request(ops=[op], payload_bytes=payload_bytes(Request(ops=[op])))
        for role, kind, count in itertools.product(("keyed", "table"), (Op.READ, Op.UPDATE), (0, 3)):
            op = Op(kind=kind, object_id=self.manifests[role].id, by_rows=True)
            (op.reads if kind == Op.READ else op.writes).add(count=count, dtype=span(1).dtype, bags=2, is_weighted=True)
            yield Request(ops=[op], payload_bytes=payload_bytes(Request(ops=[op])))
        for role, part in itertools.product(("keyed", "table", "group"), Span.Part.values()):
            object_id = self.manifests[role].id
            if not part:
                cut = rpc(self.address, "Freeze", object_id=object_id, id=f"cut-{object_id}").cut
            yield Request(
                ops=[Op(object_id=object_id, cut=cut, changes={}, reads=[Span(count=48, dtype=1, part=part)])]
            )
        yield Request(ops=[Op(kind=Op.LOAD, object_id=manifest.id, writes=[span(24)], fill={"scale": 1})])
        contribution = {"trainer": "one", "ticket": "one", "weight": 1}
        in_rounds = {"object_id": self.manifests["rounds"].id}
        stage = Op(kind=Op.STAGE, writes=[span(24)], round={"contribution": contribution}, **in_rounds)
        yield from [Request(ops=[stage], payload_bytes=96, timeout_s=0.1)] * 4
        for codec in (*GRADIENT_CODECS.values(), ANSWER_CODECS["sparse"]):
            stage.writes[0].coding = codec.coding
            yield Request(ops=[stage], payload_bytes=codec.size_bytes(24), timeout_s=0.1)
            yield Request(
                ops=[Op(held={}, reads=[Span(count=24, dtype=1, coding=codec.coding, change=1)], **in_rounds)]
            )
        yield from (Request(ops=[Op(held={}, reads=reads, **in_rounds)]) for reads in ([], [span(24)]))
        for action in RoundOp.Action.values():
            move = RoundOp(action=action, contribution=contribution, attempt=(1 << 32) + 1)
            yield from [Request(ops=[Op(kind=Op.ROUND, round=move, **in_rounds)], timeout_s=0.1)] * 2
        for manifest in self.manifests.values():
            op = Op(kind=Op.CONFIGURE, object_id=manifest.id, manifest=manifest)
            op.manifest.revision = 1
            yield Request(ops=[op])

    def valid_message(self, dice, method):
        """Fields are filled by their names, so that a new RPC gets a likely request too."""
        if method.request is Frame:
            request = dice.pick(self.requests)
            return Frame(
                request=request,
                data=bytes(request.payload_bytes),
                route={"task": PS_0, "protocol_version": wire.PROTOCOL_VERSION},
            )
        words = {
            "Variable": "var",
            "Step": dice.pick(["group", "rounds"]),
            "Gather": dice.pick(["table", "keyed"]),
            "Rows": dice.pick(["table", "keyed"]),
            "Backup": "backup",
        }
        role = next((role for word, role in words.items() if word in method.name), None)
        name = self.names[role or dice.pick(self.names)]
        if re.match("Create|Open|Claim|Settle|Save", method.name) and not dice.one_in(4):
            name = self.names["free"] + dice.pick(["", str(dice.below(1000))])
        manifest = self._new_manifest(dice.pick(self.manifests.values()))
        manifest.name = name
        whole, rows = encode_tensor(ones((6, 4))), encode_tensor(np.arange(6))
        tensors = {"w": encode_tensor(ones((5, 4))), "b": encode_tensor(ones(4))}
        values = {
            "name": name,
            "var": self.names["var"],
            "accum": self.names["accum"],
            "lr": 0.1,
            "momentum": 0.9,
            "rows": 6,
            "dim": 4,
            "rule": self.manifests["group"].spec.buckets[0].rule,
            "ids": rows,
            "manifest": manifest,
            "spec": manifest.spec,
            "id": manifest.id,
            "shards": manifest.shards,
            "claim": {"name": name, "id": manifest.id, "action": dice.below(3)},
            "object_id": self.manifests["group"].id,
            "task": PS_0,
            "holder": PS_0,
            "key": PS_0,
            "tasks": [PS_0],
            "trainer_id": dice.pick("ab"),
            "backup_id": "one",
            "patience_s": 1,
            "hold_s": 0.01,
            "count": 1,
            "registrar": PS_0,
            "lane": "shm",
            "file": self.known["file"][0],
            "size": 64,
            "update": {"client": "one", "number": dice.below(50)},
            **dict.fromkeys(["initial", "value", "grad", "grads"], whole),
            **({"indices": rows} if "Sparse" in method.name else {}),
            **(
                {"session": {"cluster_def": {"job": [{"name": "a", "tasks": {3: self.address}}]}}}
                if dice.one_in(5)
                else {}
            ),
        }
        message = method.request()
        for field in message.DESCRIPTOR.fields:
            if field.name in values:
                is_map = field.message_type and field.message_type.GetOptions().map_entry
                with suppress(TypeError, ValueError):  # Another message's field of that name has another type.
                    message.MergeFrom(method.request(**{field.name: tensors if is_map else values[field.name]}))
        return message

    def judge(self, door, code, message, sent):
        self._campaign.outcomes[code] += 1
        if code in ("INTERNAL", "UNKNOWN", "HANG"):
            self._campaign.fail(f"{code} from {door}: {message}", sent)
        elif code != "OK" and not message:
            self._campaign.fail(f"{code} from {door} names no cause", sent)
        if code == "DEADLINE_EXCEEDED":
            rpc(self.address, "Hello")  # The call may wait, but the daemon may not.
        assert self.process.popen.poll() is None, f"the daemon ended after {door}: {sent}\n{self.process.log()[-3000:]}"

    def finish(self):
        """Looks for leaks and damage, and then for a journal that does not bring the same state back."""
        checks = {
            "requests still run": lambda: metric(self.process.log(), "momentumd_requests_running") == 0,
            "bytes are still in flight": lambda: metric(self.process.log(), "momentumd_in_flight_bytes") == 0,
            "lanes are still open": lambda: metric(self.process.log(), "momentumd_lane_connections") == 0,
            "shared memory is still mapped": lambda: not memfds_of(self.process.pid),
            "threads were left": lambda: self._usage()[0] <= self._threads + _SPARE_THREADS,
            "descriptors were left": lambda: self._usage()[1] <= self._descriptors + _SPARE_DESCRIPTORS,
        }
        for symptom, check in checks.items():
            try:
                wait_until(check)
            except AssertionError:
                self._campaign.fail(symptom, f"{self._usage()}, from {self._threads, self._descriptors}")
        before = self._state()
        self.process.popen.kill()
        self.process.exit_code()
        self.look_for_tracebacks()
        self.process = self._daemons.serve(*self._flags)
        after = self._state()
        # The shards of a creator that fell silent may be removed at any moment.
        if changed := {key for key in before if after.get(key, before[key]) != before[key]}:
            self._campaign.fail("a restart changed objects", [(before[key], after[key]) for key in changed])

    def look_for_tracebacks(self):
        for traceback in re.findall(r"Traceback \(most.*\n(?:[ \t].*\n)+.*", self.process.log()):
            self._campaign.fail(f"the daemon logged {traceback.splitlines()[-1]}", traceback)

    def _state(self):
        with md.connect(self.address, transport="grpc") as client:
            if not np.array_equal(client.variable("witness").read(), _WITNESS):
                self._campaign.fail("an object that no request named has changed")
        state = {}
        for stored in rpc(self.address, "GetTaskStatus").objects:
            data = None
            with suppress(md.Error):
                op = Op(kind=Op.READ, object_id=stored.id, reads=[span(24)])
                data = rpc(self.address, "Execute", request=Request(ops=[op])).data
            state[stored.id] = stored.version, data
        return state

    def _usage(self):
        process = psutil.Process(self.process.pid)
        return process.num_threads(), process.num_fds()
