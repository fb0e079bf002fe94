"""Plans that have been used, kept for the next request that is the same but for what its sender has seen.

Training repeats a few requests for days, and checking one takes a third of its time.
"""

from momentumd_protos.v1.request_pb2 import Request
from momentumd_server.runtime.plan import LOAD, STAGE, Plan
from momentumd_server.runtime.store import Store

_PLANS_MAX = 4096
_SPANS_MAX = 16  # With more, the spans would take much memory, and the work would dwarf the check.


class SparePlans:
    def __init__(self, store: Store, bytes_max: int) -> None:
        self._store = store
        self._bytes_max = bytes_max
        self._plans: dict[tuple[str, int], Plan] = {}  # By object and kind of op. None is in use.
        store.on_end = self._plans.clear  # Or they would keep the object's memory.

    def plan_for(self, request: Request) -> Plan:
        if len(ops := request.ops) == 1 and (plan := self._plans.pop(((op := ops[0]).object_id, op.kind), None)):
            step = plan.steps[0]
            known = step.op
            known.seen_version, known.seen_stamp = op.seen_version, op.seen_stamp
            revisions = step.holding.manifest.revision
            if known == op and plan.payload_bytes == request.payload_bytes and plan.revisions == revisions:
                return plan
        return Plan(request, self._store, self._bytes_max)

    def give_back(self, plan: Plan) -> None:
        """Call it when the request has succeeded, and nothing uses the plan any more."""
        step = plan.steps[0]
        if (
            len(plan.steps) > 1
            or step.kind in (LOAD, STAGE)
            or step.holding.trouble
            or (step.accum and step.accum.trouble)
        ):
            return
        if len(step.writes) + len(step.reads) <= _SPANS_MAX:
            if len(self._plans) >= _PLANS_MAX:
                self._plans.clear()
            plan.unbind()
            self._plans[step.holding.manifest.id, step.kind] = plan
