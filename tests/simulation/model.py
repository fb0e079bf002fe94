"""What the cluster may hold, given what its callers were told. No I/O.

An object is a few *cells*, each a vector that lies on one task. Step number k subtracts a gradient of -1 from element
k of some cells, so the values show which steps each task has, and whether it has any twice.
"""

import enum
import math
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

STEPS_MAX = 20
RATES = (1.0, 7.0)
WEIGHTS = (1.0, 3.0, 9.0)  # By trainer. No sum of two of one trainer's shares in a mean is another.


class Violation(AssertionError):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Told(enum.Enum):
    NOTHING = "nothing, since it was killed or got no verdict"
    APPLIED = "that it was applied"
    REFUSED = "that it was not applied"
    UNFINISHED = "that the client would finish it"
    COUNTED = "that it was in a round"


@dataclass
class Step:
    number: int
    trainer: int
    cells: dict  # By the id of an object.
    told: Told = Told.NOTHING
    ended_s: float = math.inf
    began_s: float = 0.0
    may_be_torn: bool = True  # Its trainer has not lived to finish it.

    def __str__(self):
        return f"step {self.number} of trainer {self.trainer}, who was told {self.told.value},"


@dataclass
class Model:
    steps: list = field(default_factory=list)
    inherited: dict = field(default_factory=dict)  # By the id of a restored object: its values in the backup.
    is_forgetful: bool = False  # The tasks forget senders, so a retry can be refused for good.
    tolerance: float = 1e-9  # Compression takes a little from each gradient.
    held: dict = field(default_factory=dict)  # By an object's id, revision and version: what a trainer was given.

    def new_step(self, trainer, cells, now_s):
        self.steps.append(step := Step(len(self.steps), trainer, cells, began_s=now_s))
        return step

    def check_final(self, values, warnings, is_calm):
        """`values` are by id. `warnings` counts each trainer's of gradients that were not applied."""
        dropped = dict.fromkeys(warnings, 0)
        for step, found in self._found(values):
            if step.told is Told.APPLIED and not found.all():
                raise Violation("lost", f"{step} is at {found}")
            if found.any() != found.all() and not step.may_be_torn and not self.is_forgetful:
                raise Violation("torn", f"{step} is at {found}")
            is_mean = any(each not in (0, *RATES) for each in found.round(9))
            if found.all() and len(step.cells) == 1 and np.ptp(found) > 1e-9 and (is_mean or is_calm):
                raise Violation("torn", f"{step} met two rules: {found}")
            if step.told is Told.COUNTED and not found.any() and not step.may_be_torn:
                dropped[step.trainer] += 1
        for trainer, count in dropped.items():
            if count > warnings[trainer]:
                raise Violation("lost", f"{count} counted gradients of trainer {trainer} went without a warning")

    def check_moment(self, values, began_s, what, is_excused):
        """Of a backup or an export. It is excused if it said that it has unfinished steps."""
        steps = list(self._found(values))
        for step, found in steps:
            if step.told is Told.APPLIED and step.ended_s < began_s and not found.all():
                raise Violation("lost", f"{step} is at {found} in {what}")
            if found.any() != found.all() and not is_excused and not self.is_forgetful:
                raise Violation("torn", f"{step} is at {found} in {what}")
        for (earlier, has_earlier), (later, has_later) in combinations(steps, 2):
            is_before = earlier.told is Told.APPLIED and earlier.ended_s < later.began_s
            if is_before and has_later.any() and not has_earlier.all():
                raise Violation("torn", f"{what} has {later} but not the earlier {earlier}")

    def check_held(self, group, values):
        """A step from before the rounds may be finished in them. As an assignment does, it changes only a stamp."""
        bits, stamps = [each.tobytes() for each in values.values()], [stamp for stamp, _ in group.seen.values()]
        if self.held.setdefault((group.manifest.id, group.manifest.revision, values.version, *stamps), bits) != bits:
            raise Violation("diverged", f"two trainers hold different values of version {values.version}")

    def check_residuals(self, values, residuals):
        for object_id in values.keys() & residuals.keys():
            for number in residuals[object_id]:
                if not values[object_id][:, number].all():
                    raise Violation("stray", f"{self.steps[number]} was not applied, but has left a residual")

    def check_read(self, values, began_s):
        for step, found in self._found(values):
            if step.told is Told.APPLIED and step.ended_s < began_s and not found.all():
                raise Violation("lost", f"{step} is at {found} in a read")

    def _found(self, values):
        """Each step on these objects, with what its cells have of it. Nothing else may have changed them."""
        rest = {object_id: cells - self.inherited.get(object_id, 0) for object_id, cells in values.items()}
        for step in self.steps:
            parts = [(rest[object_id], cells) for object_id, cells in step.cells.items() if object_id in rest]
            if not parts:
                continue
            found = np.concatenate([array[cells, step.number] for array, cells in parts])
            for array, cells in parts:
                array[cells, step.number] = 0
            if not all(each == 0 or _is_once(each, step.trainer, self.tolerance) for each in found):
                raise Violation("doubled", f"{step} is at {found}")
            if step.told is Told.REFUSED and found.any():
                raise Violation("untrue", f"{step} is at {found}")
            yield step, found
        if strays := {object_id: np.argwhere(array).tolist() for object_id, array in rest.items() if array.any()}:
            raise Violation("stray", f"values that no step explains, by cell and step: {strays}")


def _is_once(value, trainer, tolerance):
    others = [weight for index, weight in enumerate(WEIGHTS) if index != trainer]
    sums = [0, *others, sum(others)]
    return any(
        math.isclose(value, rate * WEIGHTS[trainer] / (WEIGHTS[trainer] + each), rel_tol=tolerance)
        for rate in RATES
        for each in sums
    )
