"""What an eager client has on this task: tensors, functions, and the programs made from its ops and calls."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence

from momentumd_protos.dtypes import Array
from momentumd_protos.errors import InvalidArgument, NotFound, ResourceExhausted
from momentumd_protos.sizes import format_size
from momentumd_protos.tensorflow import eager_pb2 as pb
from momentumd_protos.tensorflow.graph_pb2 import NameAttrList
from momentumd_protos.tensorflow.session_pb2 import ConfigProto, DeviceAttributes
from momentumd_server.tensorflow import tensors
from momentumd_server.tensorflow.distributing import Distributed
from momentumd_server.tensorflow.framing import parse
from momentumd_server.tensorflow.graphs.devices import completed, task_of
from momentumd_server.tensorflow.graphs.expanding import FUNCTIONAL, argument, expand, function_graph, returning
from momentumd_server.tensorflow.graphs.nodes import Node, type_attr
from momentumd_server.tensorflow.graphs.reading import Library, by_name, new_node
from momentumd_server.tensorflow.host import Session
from momentumd_server.tensorflow.program import Program
from momentumd_server.tensorflow.remote import EAGER
from momentumd_server.tensorflow.signatures import Signature
from momentumd_server.tensorflow.tensors import RESOURCE

RETURN_OUTPUTS = -1  # As an operation's id.
_PREPARED_MAX = 2000
_FUNCTIONS_MAX = 100_000
_TENSORS_MAX = 1_000_000


class Context:
    def __init__(self, session: Session, request: pb.CreateContextRequest) -> None:
        self.session = session
        self.id = request.context_id
        self.step_id = self.id - (self.id >> 63 << 64)  # Single ops send and receive under the context's id, signed.
        self.view = request.context_view_id
        self._config = ConfigProto(allow_soft_placement=request.server_def.default_session_config.allow_soft_placement)
        self._versions = request.version_def
        self._library: Library = {}
        self._components: dict[str, Program] = {}
        self._prepared: OrderedDict[tuple[Hashable, ...], Program | Distributed] = OrderedDict()
        self._kept: dict[tuple[int, int], Array] = {}
        self._kept_bytes = 0
        self.set_devices(request.cluster_device_attributes)

    def set_devices(self, cluster_devices: Sequence[DeviceAttributes]) -> None:
        others = [each for each in cluster_devices if task_of(each.name) != self.session.task]
        self._devices = [*self.session.devices(), *others]
        self._unprepare([key for key, each in self._prepared.items() if isinstance(each, Distributed)])

    def close(self) -> None:
        """Anonymous variables go with their handles."""
        self._kept.clear()
        self.session.host.steps.end(self.step_id)

    # Tensors

    def keep(self, op_id: int, values: Sequence[Array], numbers: Sequence[int] = ()) -> None:
        size_bytes, limit_bytes = sum(each.nbytes for each in values), self.session.host.runtime.limits.memory_bytes
        if self._kept_bytes + size_bytes > limit_bytes or len(self._kept) >= _TENSORS_MAX:
            raise ResourceExhausted(
                f"a client may keep {_TENSORS_MAX} tensors on {self.session.task}, of {format_size(limit_bytes)} in "
                "all; see --memory-limit",
                "OUT_OF_MEMORY",
            )
        for number, value in zip(numbers or range(len(values)), values, strict=False):
            self.forget(op_id, number)
            self._kept[op_id, number] = value
            self._kept_bytes += value.nbytes

    def forget(self, op_id: int, number: int) -> None:
        if (value := self._kept.pop((op_id, number), None)) is not None:
            self._kept_bytes -= value.nbytes

    async def _inputs(self, operation: pb.Operation) -> list[Array]:
        inputs: dict[int, Array] = {}
        absent = {}
        for at, each in enumerate(operation.op_inputs):
            if each.HasField("tensor"):
                inputs[at] = tensors.decode(each.tensor)
            elif (value := self._kept.get((each.remote_handle.op_id, each.remote_handle.output_num))) is not None:
                inputs[at] = value
            else:
                absent[at] = each.remote_handle
        if absent:
            inputs |= zip(absent, await asyncio.gather(*map(self._fetch, absent.values())), strict=True)
        return [inputs[at] for at in sorted(inputs)]

    async def _fetch(self, handle: pb.RemoteTensorHandle) -> Array:
        """A function's argument may be kept on any task."""
        if (task := task_of(handle.device)) in ("", self.session.task):
            raise InvalidArgument(
                f"Unable to find the relevant tensor remote_handle: Op ID: {handle.op_id}, Output num: "
                f"{handle.output_num}. The op that makes it has failed, or {self.session.task} has restarted",
                "UNKNOWN_TENSOR",
            )
        copy = pb.Operation(
            id=RETURN_OUTPUTS, name="Identity", device=handle.device, op_inputs=[{"remote_handle": handle}]
        )
        copy.attrs["T"].type = handle.dtype
        request = pb.EnqueueRequest(context_id=self.id, queue=[{"operation": copy}])
        reply = parse(pb.EnqueueResponse, await self.session.call(task, EAGER + "Enqueue", request))
        return tensors.decode(reply.queue_response[0].tensor[0])

    # Functions

    def register(self, request: pb.RegisterFunctionOp) -> None:
        if len(self._library) + len(self._components) >= _FUNCTIONS_MAX:
            raise ResourceExhausted(f"a client may have {_FUNCTIONS_MAX} functions; is it retracing?", "TOO_LARGE")
        added, signature = by_name([*request.library.function, request.function_def]), request.function_def.signature
        if not request.is_component_function:
            self._library |= added
            return
        # Now, because by the time it is called, the other components are running.
        dtypes = [dtype for each in Signature.of_function(signature).inputs for dtype in each.dtypes({})]
        arguments = [argument(index, dtype, "") for index, dtype in enumerate(dtypes)]
        nodes = function_graph(NameAttrList(name=signature.name), self._library | added, arguments, "")
        self._components[signature.name] = self.session.compile(nodes, shares_state=False)

    def remove(self, name: str) -> None:
        self._library.pop(name, None)
        self._components.pop(name, None)
        self._unprepare([key for key in self._prepared if key[0] == name])

    def _unprepare(self, keys: Sequence[tuple[Hashable, ...]]) -> None:
        for key in keys:
            if isinstance(prepared := self._prepared.pop(key), Distributed):
                prepared.release()

    # Running

    async def run(self, operation: pb.Operation) -> list[Array]:
        session = self.session
        if operation.is_component_function:
            with session.stepping(operation.func_step_id) as rendezvous:
                if (program := self._components.get(operation.name)) is None:
                    raise NotFound(f"there is no function {operation.name!r}", "UNKNOWN_FUNCTION")
                return await session.execute(program, await self._inputs(operation), rendezvous)
        inputs = await self._inputs(operation)
        homes = {at: each.flat[0].device for at, each in enumerate(inputs) if tensors.number_of(each) == RESOURCE}
        attrs = frozenset((key, value.SerializeToString(deterministic=True)) for key, value in operation.attrs.items())
        key = (operation.name, operation.device, attrs, len(inputs), *homes.items())
        if key not in self._prepared:
            self._prepared[key] = await self._prepare(operation, inputs, homes)
            if len(self._prepared) > _PREPARED_MAX:
                self._unprepare([next(iter(self._prepared))])
        self._prepared.move_to_end(key)
        if isinstance(prepared := self._prepared[key], Distributed):
            return await prepared.run(inputs)
        with session.host.steps.joining(self.step_id) as rendezvous:
            return await session.execute(prepared, inputs, rendezvous)

    async def _prepare(
        self, operation: pb.Operation, inputs: Sequence[Array], homes: Mapping[int, str]
    ) -> Program | Distributed:
        session, device = self.session, completed(operation.device, self.session.cpu)
        arguments = [argument(at, tensors.number_of(each), device) for at, each in enumerate(inputs)]
        is_call = operation.name in self._library or operation.name in FUNCTIONAL
        if is_call:
            for at, home in homes.items():  # What uses a resource is drawn to this node, and so to the resource.
                edge = (arguments[at], 0)
                arguments[at] = Node(f"resource.{at}", "Identity", type_attr(edge), home, [edge])
        if operation.name in self._library:
            nodes = function_graph(
                NameAttrList(name=operation.name, attr=operation.attrs), self._library, arguments, ""
            )
            for node in nodes:
                node.device = device if node.op == "_Retval" else node.device
        else:
            node = new_node(operation.name, operation.name, operation.attrs, device, self._library)
            node.inputs = [(each, 0) for each in arguments]
            nodes = expand([node, *returning([(node, at) for at in range(len(node.outputs()))], device)], self._library)
        if not is_call:
            return session.compile(nodes, shares_state=False)
        return await Distributed.prepare(
            session, nodes, self._library, self._devices, device, self._config, self._versions, False
        )
