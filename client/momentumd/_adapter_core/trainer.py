"""What both ways of training do about weights that are loaded, frozen and unfrozen."""

from collections.abc import Collection

import momentumd as md
from momentumd._adapter_core.model import Role
from momentumd._adapter_core.replica import Replica
from momentumd._adapter_core.watch import Watch


class Trainer:
    """Until its first step, any change of the weights counts as a load. Later, those that `note_load` announces do."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.group = replica.group
        self._watch = Watch(replica)
        self._has_stepped = False
        self._load_noted = False
        self._trained: frozenset[str] = frozenset()

    @property
    def is_unsettled(self) -> bool:
        """Whether the model may hold weights that were loaded."""
        return self._load_noted or not self._has_stepped

    def note_load(self) -> None:
        """Call it before weights are loaded into the model."""
        self._load_noted = True

    def attach(self) -> None:
        """A read must follow. It finds out if the group has left rounds, or been restored."""
        try:
            if self.group.rounds:
                self.replica.model.island.first(self.group.attach)
        except md.FailedPrecondition as error:
            if error.reason not in ("WRONG_MODE", "RESTORED"):
                raise

    def enter(self) -> bool:
        """Attaches, and receives every tensor. Returns whether the group has been restored meanwhile."""
        self.attach()
        if was_restored := self.replica.fetch():
            self.attach()
        return was_restored

    def detach(self) -> None:
        self.replica.model.island.each(self.group.detach)

    def pull(self) -> None:
        self.replica.model.refresh()
        self.replica.fetch()
        self.replica.load()
        self._load_noted = False

    def assign(self) -> None:
        self.replica.model.refresh()
        self.replica.assign_all()
        self._load_noted = False

    def settle(self, before_forward: bool = False) -> bool:
        """Decides about weights that were loaded. False if the model's have been replaced, so gradients are stale."""
        if not self.is_unsettled:
            return True
        self.replica.model.refresh()
        kept = self._settle(before_forward) if self.replica.is_whole else True
        self._load_noted = False
        return kept

    def _settle(self, before_forward: bool) -> bool:
        replica = self.replica
        loaded = replica.differing([*replica.stepped, *replica.still])
        was_noted = replica.model.island.any(self._load_noted)
        if not was_noted and all(replica.tensors[name].role is Role.UNLISTED for name in loaded):
            return True  # If there are any, another optimizer has stepped first.
        state = replica.differing(replica.averaged)
        if before_forward:  # After it, the batch has changed the state too.
            loaded += state
        return replica.settle_load(loaded, state) if loaded else True

    def _refresh(self) -> None:
        model = self.replica.model
        model.refresh()
        if model.trained is not self._trained:
            self.replica.start_training(sorted(model.trained - self._trained))
            self._trained = model.trained

    def _average_moved(self, changed: Collection[str]) -> list[str]:
        """Of tensors that the program has changed, the still ones are averaged from now on. Gives the others."""
        still = set(self.replica.still) if changed else ()
        self.replica.start_averaging([name for name in changed if name in still])
        return [name for name in changed if name not in still]

    def _base_was_replaced(self) -> bool:
        if replaced := self.replica.base_was_replaced():
            self.replica.load()
        return replaced

    def _shared_weight(self, weight: float) -> float:
        """An island's processes must give one weight."""
        weights = self.replica.model.island.gather(weight)
        if len(weights) == 1:
            return weight
        return sum(weights) / len(weights)
