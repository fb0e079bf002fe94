"""The bytes on a trainer's sockets in a steady round of DiLoCo, with each compression."""

from contextlib import ExitStack

from benchmarks.diloco_site import Link, Site
from benchmarks.diloco_trainer import DiLoCoTrainer
from benchmarks.diloco_work import Replay, call_all, count_of, model_shapes
from benchmarks.forks import Forked
from benchmarks.resnet import Shapes

COMPRESSIONS = ("float32", "int8", "int4", "sparse")
TRAINER_COUNTS, QUICK_TRAINER_COUNTS = (2, 8), (2,)
MODEL_DIVISOR = 4  # It saves minutes. A round's fixed bytes weigh more beside a smaller model, so no ratio gains.
WARM_UP_ROUNDS, COUNTED_ROUNDS = 1, 2


def round_bytes(shapes: Shapes, count: int, compression: str, replay: Replay) -> float:
    """The mean for a trainer and a round: both ways, on all of its connections, with TLS."""
    is_exact = compression == "float32"
    options = {"inner_steps": 1} | ({} if is_exact else {"compression": compression})
    with ExitStack() as stack:
        site = Site(stack, secure=True, journal=False, links=[Link()] * count)
        trainers = []
        for index in range(count):
            trainers.append(stack.enter_context(Forked(DiLoCoTrainer, shapes, index, site.relayed(index), options)))
            trainers[0].wait_until_built()  # It creates the group, which the others then need not send.
        totals = []
        for _ in range(WARM_UP_ROUNDS + COUNTED_ROUNDS):
            call_all(trainers, "round")
            totals.append(sum(site.carried_bytes()))
        site.require_carried(4 * count_of(shapes))
        check = replay.require_equal if is_exact else replay.require_nearer
        check(compression, call_all(trainers, "sample"))
    return (totals[-1] - totals[WARM_UP_ROUNDS - 1]) / COUNTED_ROUNDS / count


def measure(*, quick: bool) -> dict[str, dict[str, float]]:
    shapes = model_shapes(quick, MODEL_DIVISOR)
    sizes = {}
    for count in QUICK_TRAINER_COUNTS if quick else TRAINER_COUNTS:
        replay = Replay(shapes, count, WARM_UP_ROUNDS + COUNTED_ROUNDS)
        sizes[str(count)] = {each: round_bytes(shapes, count, each, replay) for each in COMPRESSIONS}
    return sizes
