"""The operator's rules that this task has, and whether an object's are among them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from momentumd_common.errors import Error, FailedPrecondition, reworded
from momentumd_common.layout import Manifest
from momentumd_common.rule_definitions import Definition, find_definition
from momentumd_common.rules import Custom, Rule
from momentumd_protos.v1.request_pb2 import Op
from momentumd_server.devices.cpu import CpuBackend
from momentumd_server.devices.inventory import Device
from momentumd_server.devices.traced import IDLE
from momentumd_server.devices.trials import Trials

if TYPE_CHECKING:
    from momentumd_server.runtime.step import Step
    from momentumd_server.runtime.store import StoredObject


class _StandIn(Rule):
    """Takes the place of a missing rule during a replay, since the object may turn out to have been deleted."""

    lr, clip_norm = 0.0, None

    def __init__(self, refusal: Error) -> None:
        self.refusal = refusal

    @property
    def kernel(self) -> str:
        return IDLE

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return ()


class RuleBook:
    def __init__(self, task: str, definitions: Mapping[str, Definition], host: CpuBackend) -> None:
        self.definitions = definitions
        self._task = task
        self._trials = Trials(host)
        self._is_recovering = False
        self._has_stand_ins = False
        self._spoiled: dict[str, Error] = {}  # By id: objects for which the replay has had to pass over an update.

    async def prepare(self, manifest: Manifest, devices: Mapping[int, Device]) -> None:
        """Refuses an object whose updates could not be applied. Call it before its manifest is journaled.

        `devices` are those of this task's shards. With only built-in rules it does not suspend.
        """
        if self._is_recovering or not manifest.spec.custom_rules:
            return
        for rule in manifest.spec.custom_rules:
            if refusal := self._refusal(rule):
                raise refusal
        for index, device in devices.items():
            bucket = manifest.spec.buckets[manifest.shards[index].bucket]
            if isinstance(bucket.rule, Custom) and (error := await self._trials.run(manifest.spec, bucket, device)):
                raise FailedPrecondition(
                    f"the rule {bucket.rule.name!r} does not compile for {bucket.dtype} on {device}: {error}",
                    "RULE_NOT_COMPILED",
                )

    def _refusal(self, rule: Custom) -> Error | None:
        try:
            own = find_definition(self.definitions, rule.name, self._task)
        except Error as error:
            return error
        if own == rule.definition:
            return None
        return FailedPrecondition(
            f"the rule {rule.name!r} of {self._task} is another function than the one that is needed: its digest is "
            f"{own.digest}, not {rule.definition and rule.definition.digest}; "
            "give every task the same function, and a changed one a new name",
            "RULE_CHANGED",
        )

    # Recovery

    def runnable(self, rule: Rule | None) -> Rule | None:
        """Returns what a shard is to run. It is the rule itself, except in a recovery that lacks it."""
        if isinstance(rule, Custom) and (refusal := self._refusal(rule)):
            assert self._is_recovering
            self._has_stand_ins = True
            return _StandIn(refusal)
        return rule

    def note_replayed(self, step: "Step") -> None:
        for op in step.ops if self._has_stand_ins else ():
            for write in op.writes:
                if op.kind == Op.UPDATE and not write.is_value and isinstance(write.shard.rule, _StandIn):
                    self._spoiled[op.stored.manifest.id] = write.shard.rule.refusal

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Meanwhile objects may have rules that this task lacks. `require_rules_of` must follow."""
        self._is_recovering = True
        try:
            yield
        finally:
            self._is_recovering = False

    def require_rules_of(self, recovered: Iterable["StoredObject"], where: object) -> None:
        for manifest in (each.manifest for each in recovered):
            for rule in manifest.spec.custom_rules:
                if refusal := self._refusal(rule):
                    raise reworded(refusal, f"cannot load {manifest} from {where}: ")
            if refusal := self._spoiled.get(manifest.id):
                raise reworded(
                    refusal,
                    f"cannot replay the updates that {manifest} had under an earlier rule, in {where}: ",
                    ". After one orderly stop, that rule is no longer needed",
                )
