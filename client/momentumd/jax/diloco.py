"""DiLoCo around an Optax optimizer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import momentumd as md
from momentumd._adapter_core.diloco import InnerSteps, wanted_for_diloco
from momentumd._adapter_core.fingerprint import digest_of
from momentumd._adapter_core.pace import Pace
from momentumd._adapter_core.replica import Replica
from momentumd._adapter_core.resuming import trainer_for
from momentumd.jax._processes import to_host
from momentumd.jax._tree import PyTree, TreeModel, like
from momentumd_common.dtypes import Array
from momentumd_common.rules import Rule

_NOT_STARTED = [0, 0]
_WAY_OUT = "call start() again, and go on from the trees that it gives"


class DiLoCoState(NamedTuple):
    position: Any  # Three int32: the steps in this round, and a digest of the values that it started from.
    inner: Any


class DiLoCo:
    """An Optax optimizer that wraps `inner`. After every `inner_steps` updates, `step` takes an outer one.

    `init` and `update` are Optax's, and can be jitted. `start` and `step` talk to the cluster. They take and give
    the model's variables, and the optimizer's state or any tree that holds it. A new group's rounds wait for the
    trainers that are attached, and its rule is Nesterov's with lr 0.7. Other options go to `client.parameters`.

    With `inner_seconds`, rounds go by the clock, and each trainer is weighted by its steps. With `fragments`, the model
    is sent in so many parts, in turn, and training goes on for `overlap_steps` while each travels.
    """

    group: md.Group

    def __init__(
        self,
        client: md.Client,
        name: str,
        inner: Any,
        *,
        inner_steps: int | None = None,
        inner_seconds: float | None = None,
        fragments: int = 1,
        overlap_steps: int = 0,
        rounds: md.Rounds | Literal[False] | None = None,
        rule: Rule | None = None,
        rules: Mapping[str, Rule] | None = None,
        **options: Any,
    ) -> None:
        self.inner = inner
        self._pace = Pace(inner_steps, inner_seconds, fragments, overlap_steps)
        self.inner_steps = self._pace.inner_steps
        self._client, self._name = client, name
        self._wanted = wanted_for_diloco(rule, rules, rounds, options)
        self._opened: tuple[TreeModel, InnerSteps] | None = None
        self._start = _NOT_STARTED  # The digest of this round's.
        self._counted = 0  # The steps in `position` that the trainer has been told of.

    def init(self, params: PyTree) -> DiLoCoState:
        return DiLoCoState(jnp.zeros(3, jnp.int32), self.inner.init(params))

    def update(self, grads: PyTree, state: DiLoCoState, params: PyTree = None, **extra: Any) -> tuple[PyTree, Any]:
        updates, inner = self.inner.update(grads, state.inner, params, **extra)
        return updates, DiLoCoState(state.position + np.array([1, 0, 0], np.int32), inner)

    def start(
        self, variables: PyTree, state: PyTree, state_dict: Mapping[str, Any] | None = None
    ) -> tuple[PyTree, PyTree]:
        """Creates the group or joins it. A checkpoint's variables and state go on in their round, if it is open.

        Call it again after loading weights, and to go on from the cluster's values after a timeout or a restore.
        With compression or fragments, also give it the checkpoint's `state_dict`.
        """
        is_first = self._opened is None
        if is_first:
            model = TreeModel(variables)
            replica = Replica(self._client, self._name, model, self._wanted, _WAY_OUT)
            self._opened, self.group = (model, trainer_for(replica, self._pace)), replica.group
        model, trainer = self._take(variables)
        replica = trainer.replica
        steps, *start = _position_in(state)
        was_restored = trainer.enter()
        if state_dict is not None and not was_restored:
            trainer.load_state_dict(state_dict)
            if trainer.goes_on():
                return self._result(state)
        if was_restored:  # These trees are the abandoned run's.
            replica.load()
            steps = 0
        elif start != self._digest() or (not steps and replica.differing(replica.stepped)):
            was_loaded = start != _NOT_STARTED or not is_first
            loaded = replica.differing(replica.tensors) if was_loaded else []
            if not loaded or not replica.settle_load(loaded, ()):
                replica.load()
            steps = 0 if self.group.version else steps
        trainer.take_steps(steps)
        return self._result(state)

    def state_dict(self, variables: PyTree) -> dict[str, Array]:
        """This trainer's residuals and any fragment in flight, to save beside those variables. Shapes are fixed."""
        model, trainer = self._take(variables)
        saved = trainer.state_dict()
        model.let_go()
        return saved

    def step(self, variables: PyTree, state: PyTree, *, weight: float = 1.0) -> tuple[PyTree, PyTree]:
        """Call it after every update. It gives its arguments back, unless it is time for `sync`."""
        if not self._follow(state):
            return self.start(variables, state)
        if not self._started()[1].is_due():
            return variables, state
        self._take(variables)[1].exchange(weight)
        return self._result(state)

    def sync(
        self, variables: PyTree, state: PyTree, *, lr: float | None = None, weight: float = 1.0
    ) -> tuple[PyTree, PyTree]:
        """Ends this trainer's part of the round now, waits for the others, and gives the result."""
        if not self._follow(state):
            return self.start(variables, state)
        _, trainer = self._take(variables)
        trainer.sync(lr, weight)
        return self._result(state)

    def finish(self, variables: PyTree, state: PyTree, *, weight: float = 1.0) -> tuple[PyTree, PyTree]:
        """Sends any steps since the last round, and tells rounds not to wait for this trainer any more."""
        if _position_in(state)[0]:
            variables, state = self.sync(variables, state, weight=weight)
        self._started()[1].detach()
        return variables, state

    def assign(self, variables: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """Overwrites the group's values with these. Its slots stay."""
        self._take(variables)[1].assign()
        return self._result(state)

    def _follow(self, state: PyTree) -> bool:
        """Tells the trainer of the updates in `state`. False if that is a checkpoint's, from another round."""
        steps, *start = _position_in(state)
        _, trainer = self._started()
        if start != self._start:
            return False
        if self.inner_steps != trainer.pace.inner_steps:
            trainer.pace = replace(self._pace, inner_steps=self.inner_steps)
        trainer.count(steps - self._counted)
        self._counted = steps
        return True

    def _started(self) -> tuple[TreeModel, InnerSteps]:
        if self._opened is None:
            raise md.FailedPrecondition(f"call start() before training with {self._name!r}", "PULL_NEEDED")
        return self._opened

    def _take(self, variables: PyTree) -> tuple[TreeModel, InnerSteps]:
        model, trainer = self._started()
        if missing := model.tensors.keys() - set(model.take(variables, self._name, "variables")):
            raise md.InvalidArgument(f"`variables` lacks {min(missing)!r}; pass the whole tree", "UNKNOWN_TENSOR")
        return model, trainer

    def _digest(self) -> list[int]:
        model, trainer = self._started()
        # Without its `state_dict`, a checkpoint cannot go on from a moment at which a fragment was on its way.
        moment = np.asarray(-1 - trainer.version if trainer.is_sending else trainer.version)
        own = digest_of([moment, *trainer.replica.received.values()])
        joined = digest_of(np.frombuffer(each, np.uint8) for each in model.island.gather(own))
        digest: list[int] = np.frombuffer(joined, np.int32)[:2].tolist()
        return digest

    def _result(self, state: PyTree) -> tuple[PyTree, PyTree]:
        self._start, self._counted = self._digest(), self._started()[1].steps
        position = np.array([self._counted, *self._start], np.int32)

        def moved_on(node: Any) -> Any:
            if not _is_ours(node):
                return node
            return node._replace(position=jax.tree.map(lambda old: like(old, position), node.position))

        return self._started()[0].tree(), jax.tree.map(moved_on, state, is_leaf=_is_ours)


def _is_ours(node: Any) -> bool:
    return isinstance(node, DiLoCoState)


def _position_in(state: PyTree) -> list[int]:
    found = [node for node in jax.tree.leaves(state, is_leaf=_is_ours) if _is_ours(node)]
    if len(found) != 1:
        raise md.InvalidArgument(f"`state` must hold one state of this optimizer, not {len(found)}", "FOREIGN_STATE")
    (leaf,) = jax.tree.leaves(found[0].position)
    if isinstance(leaf, jax.core.Tracer):
        raise md.InvalidArgument("`state` is being traced; call momentumd outside jit and grad", "BAD_GRADIENTS")
    position: list[int] = to_host(leaf).tolist()
    return position
