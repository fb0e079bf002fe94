"""Fuzzes TensorFlow's services with spoiled graphs and functions, and with every op on arbitrary inputs."""

import resource

import grpc
import numpy as np
from google.protobuf import text_format

from momentumd_protos.tensorflow import eager_pb2, graph_pb2, session_pb2
from momentumd_server.tensorflow import tensors
from momentumd_server.tensorflow.ops import OPS
from momentumd_server.tensorflow.signatures import signature_of
from tests.fuzz.mutations import Mutator, spoiled
from tests.support.daemons import Daemons, channel_to

MASTER, WORKER, EAGER = "/tensorflow.MasterService/", "/tensorflow.WorkerService/", "/tensorflow.eager.EagerService/"
_PATIENCE_S = 0.25  # A spoiled loop may rightly never end.
_DAEMON_BYTES_MAX = 4 << 30  # So that an op which escapes its limit is a finding, and does not exhaust the machine.
_SYMPTOMS = ("see its log", "the system refused")


def _node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "input": inputs, "attr": attrs}


def _function(name, nodes, result, dtype):
    signature = {"name": name, "input_arg": [{"name": "x", "type": 3}], "output_arg": [{"name": "y", "type": dtype}]}
    return {"signature": signature, "node_def": nodes, "ret": {"y": result}}


def _constant(name, value):
    return _node(name, "Const", dtype={"type": 3}, value={"tensor": tensors.to_proto(np.array(value, np.int32))})


def counting_graph():
    """`read` gives 6: a loop counts to 5, a conditional adds one, and a variable takes the result."""
    ints, ones = {"type": 3}, {"list": {"type": [3]}}
    below, more = {"func": {"name": "below"}}, {"func": {"name": "more"}}
    functions = [
        _function("below", [_constant("k", 5), _node("z", "Less", "x", "k:output:0", T=ints)], "z:z:0", 10),
        _function("more", [_constant("k", 1), _node("z", "AddV2", "x", "k:output:0", T=ints)], "z:z:0", 3),
    ]
    nodes = [
        _constant("zero", 0),
        _node("loop", "While", "zero", T=ones, cond=below, body=more),
        _node("choice", "If", "loop", "loop", Tcond=ints, Tin=ones, Tout=ones, then_branch=more, else_branch=more),
        _node("count", "VarHandleOp", dtype=ints, shape={"shape": {}}) | {"device": "/device:CPU:1"},
        _node("assign", "AssignVariableOp", "count", "choice", dtype=ints),
        _node("read", "ReadVariableOp", "count", "^assign", dtype=ints),
    ]
    return graph_pb2.GraphDef(node=nodes, library={"function": functions})


class _Target:
    def __init__(self, daemons, campaign):
        config = {"device_count": {"CPU": 2}}
        flags = daemons.server_def({"ps": ["127.0.0.1:0"]}, default_session_config=config)
        self.process = daemons.serve(*flags, "--memory-limit=256MiB", "--max-request=32MiB")
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (_DAEMON_BYTES_MAX, _DAEMON_BYTES_MAX))
        self._channel = daemons.enter_context(channel_to(self.process.address))
        self._campaign = campaign

    def call(self, path, message, timeout_s=_PATIENCE_S):
        data = message if isinstance(message, bytes) else message.SerializeToString()
        try:
            reply, code = self._channel.unary_unary(path)(data, timeout=timeout_s), "OK"
        except grpc.RpcError as failure:
            reply, code = None, failure.code().name
            if any(each in failure.details() for each in _SYMPTOMS) or code in ("UNAVAILABLE", "UNKNOWN"):
                shown = (
                    message if isinstance(message, bytes) else text_format.MessageToString(message, as_one_line=True)
                )
                self._campaign.fail(failure.details(), shown)
        self._campaign.outcomes[code] += 1
        return reply

    def step(self, graph, timeout_s=_PATIENCE_S):
        if reply := self.call(MASTER + "CreateSession", session_pb2.CreateSessionRequest(graph_def=graph), timeout_s):
            handle = session_pb2.CreateSessionResponse.FromString(reply).session_handle
            step = session_pb2.RunStepRequest(session_handle=handle, fetch=["read:0"])
            reply = self.call(MASTER + "RunStep", step, timeout_s)
            self.call(MASTER + "CloseSession", session_pb2.SessionRequest(session_handle=handle), 10)
        return reply and tensors.decode(session_pb2.RunStepResponse.FromString(reply).tensor[0].tensor)

    def check_works(self):
        self.call(MASTER + "Reset", session_pb2.ResetRequest(), 30)
        if (found := self.step(counting_graph(), 30)) != 6:
            self._campaign.fail(f"a sound graph gives {found}", self.process.log())
        self.call(EAGER + "CreateContext", eager_pb2.CreateContextRequest(context_id=1), 30)


def _arbitrary_op(dice):
    name = dice.pick(sorted(set(OPS) - {"ShutdownTPUSystem"}))
    operation, signature = eager_pb2.Operation(id=-1, name=name), signature_of(name)
    for argument in (*signature.inputs, *signature.outputs):
        if argument.count_attr:
            operation.attrs[argument.count_attr].i = 2
        if argument.is_mixed_list:
            operation.attrs[argument.dtype].list.type[:] = [1, 3]
        elif isinstance(argument.dtype, str) and argument.dtype not in operation.attrs:
            is_index = argument.dtype.lower().startswith(("tind", "tidx", "index", "tshape", "taxis", "tperm"))
            operation.attrs[argument.dtype].type = dice.pick([3, 9] if is_index else [1, 1, 3, 3, 9, 2, 7, 10, 19, 8])
    for dtype in (dtype for argument in signature.inputs for dtype in argument.dtypes(operation.attrs)):
        shape = dice.pick([(), (), (1,), (2,), (2,), (0,), (2, 2), (2, 0), (1, 2, 2)])
        numbers = [dice.pick([0, 1, 1, 2, -1, 3, 2**31 - 1, -(2**31), 70_000]) for _ in range(int(np.prod(shape)))]
        if dtype in (tensors.RESOURCE, tensors.VARIANT):
            message = graph_pb2.TensorProto(
                dtype=dtype, resource_handle_val=[{"name": "count", "device": "/device:CPU:1"}]
            )
        elif dtype == tensors.STRING:
            message = tensors.to_proto(np.array([b"%d" % each for each in numbers], object).reshape(shape))
        else:
            with np.errstate(all="ignore"):
                message = tensors.to_proto(np.array(numbers).astype(tensors.dtype_of(dtype)).reshape(shape))
        operation.op_inputs.add(tensor=message)
    return eager_pb2.EnqueueRequest(context_id=1, queue=[{"operation": operation}])


def fuzz(campaign, folder):
    graph = counting_graph()
    names = [node.name for node in graph.node]
    known = {"name": [*names, "below", "more"], "input": [*names, "x", "^loop", "loop:1", "z:z:0"]}
    known["op"] = ["Merge", "Switch", "Enter", "Exit", "NextIteration", "Identity", "_Recv", "_Arg", "more", "Case"]
    with Daemons(folder) as daemons:
        target = _Target(daemons, campaign)

        def case(dice):
            changed = Mutator(dice, known).mutated(graph)
            match dice.below(8):
                case 0 | 1 | 2:
                    target.step(changed)
                case 3:
                    request = session_pb2.RegisterGraphRequest(graph_def=changed).SerializeToString()
                    if reply := target.call(
                        WORKER + "RegisterGraph", spoiled(dice, request) if dice.one_in(3) else request
                    ):
                        handle = session_pb2.RegisterGraphResponse.FromString(reply).graph_handle
                        target.call(
                            WORKER + "RunGraph",
                            session_pb2.RunGraphRequest(graph_handle=handle, step_id=dice.below(2**60)),
                        )
                case _:
                    target.call(EAGER + "Enqueue", _arbitrary_op(dice))

        campaign.run(case, target.check_works)
        target.check_works()
        if "Traceback" in (log := target.process.log()) and not campaign.failures:
            campaign.fail("the daemon logged a traceback", log)
