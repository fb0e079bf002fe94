"""Train a recommender whose embeddings are in sharded tables, from trainers that never wait for each other.

The data is InstEval, from the R package lme4 by D. Bates, M. Maechler, B. Bolker and S. Walker: 73,421 ratings
of lectures by students at ETH Zurich.
"""

import json
import multiprocessing
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import momentumd as md
import momentumd.torch as mdt
from examples import common
from examples.files import BadFile
from examples.ratings import Ratings, load_ratings

HELD_OUT_SHARE = 0.1
RATINGS_MIN = 10


def parse(arguments: Sequence[str] | None = None) -> Namespace:
    parser = common.parser_for("recommender", __doc__)
    parser.add_argument("--csv", type=Path, help="your own table of users, items and ratings")
    for role in ("user", "item", "rating"):
        parser.add_argument(f"--{role}", help=f"the name or number of its {role} column")
    parser.add_argument("--lme4", type=Path, help="the folder of the R package lme4")
    parser.add_argument("--trainers", type=common.count, default=2, help="trainer processes")
    parser.add_argument("--epochs", type=common.count, default=10, help="passes over the ratings")
    parser.add_argument("--dim", type=common.count, default=16, help="factors for each user and item")
    parser.add_argument("--batch-size", type=common.count, default=512, help="ratings in a step")
    parser.add_argument("--lr", type=float, default=0.04, help="Adagrad's learning rate")
    parser.add_argument("--penalty", type=float, default=0.15, help="the weight of the factors' squared length")
    return parser.parse_args(arguments)


class Factorisation(torch.nn.Module):
    """Predicts a standardised rating. A row holds a bias, and then the factors."""

    def __init__(self, client: md.Client) -> None:
        super().__init__()
        self.users = mdt.Embedding(client, "users")  # Without a size, this attaches to the table.
        self.items = mdt.Embedding(client, "items")

    def forward(self, ratings: Ratings) -> tuple[torch.Tensor, torch.Tensor]:
        """Each rating's squared error, and the squared length of its factors."""
        user, item = mdt.embed([(self.users, torch.tensor(ratings.users)), (self.items, torch.tensor(ratings.items))])
        predicted = user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)
        length = user[:, 1:].square().sum(dim=1) + item[:, 1:].square().sum(dim=1)
        return (predicted - torch.tensor(ratings.scores)).square(), length


def train_one_epoch(options: Namespace, target: str, ratings: Ratings) -> None:
    torch.set_num_threads(1)
    with md.connect(target) as client:
        model = Factorisation(client)
        optimizer = mdt.TableOptimizer(model)
        for batch in batches(ratings, options.batch_size):
            errors, lengths = model(batch)
            (errors + options.penalty * lengths).sum().backward()
            optimizer.step()


def batches(ratings: Ratings, size: int) -> list[Ratings]:
    count = len(ratings.scores)
    return [ratings.take(np.arange(start, min(start + size, count))) for start in range(0, count, size)]


@torch.no_grad()
def root_mean_square_error(model: Factorisation, ratings: Ratings) -> float:
    return float(torch.cat([model(batch)[0] for batch in batches(ratings, 2**16)]).mean().sqrt())


def main() -> None:
    options = parse()
    ratings, names = load_ratings(options)
    count = len(ratings.scores)
    if count < RATINGS_MIN:
        raise BadFile(f"there are {count} ratings, and it takes {RATINGS_MIN} to hold some out")
    common.console.print(f"{count:,} ratings of {len(names.items):,} items by {len(names.users):,} users")
    random = np.random.default_rng(0)
    held_out_at, training_at = np.split(random.permutation(count), [int(count * HELD_OUT_SHARE)])
    mean, deviation = float(ratings.scores[training_at].mean()), float(ratings.scores[training_at].std()) or 1.0
    ratings = ratings._replace(scores=(ratings.scores - mean) / deviation)
    parts = {"training": ratings.take(training_at), "held out": ratings.take(held_out_at)}
    curves: dict[str, common.Curve] = {name: {} for name in parts}
    # A fork server has no gRPC channel to break, and imports PyTorch once for all trainers.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # An optimizer imports the second.
    with (
        md.LocalCluster({"ps": options.daemons}) as cluster,
        md.connect(cluster.target) as client,
        ProcessPoolExecutor(options.trainers, context) as pool,
        common.progress_bars() as progress,
    ):
        # The accumulator's start keeps a row's first steps small, while little is known about it.
        rule = md.Adagrad(lr=options.lr, initial_accumulator_value=10.0)
        for name, rows in names._asdict().items():
            table = client.table(name, len(rows), 1 + options.dim, rule=rule, init="normal")
            common.console.print(f"{name}: {table.rows:,} × {table.dim} on {', '.join(table.devices)}")
        model = Factorisation(client)
        for epoch in progress.track(range(1, options.epochs + 1), description="epochs"):
            shares = np.array_split(random.permutation(training_at), options.trainers)
            for trainer in [pool.submit(train_one_epoch, options, cluster.target, ratings.take(at)) for at in shares]:
                trainer.result()
            for name, part in parts.items():
                curves[name][epoch] = deviation * root_mean_square_error(model, part)
        options.out.mkdir(parents=True, exist_ok=True)
        for name in names._fields:
            client.export(name, options.out / f"{name}.safetensors")
    (options.out / "rows.json").write_text(json.dumps(names._asdict() | {"mean": mean, "deviation": deviation}))
    error = curves["held out"][options.epochs]
    baseline = deviation * float(np.sqrt(np.square(parts["held out"].scores).mean()))
    common.console.print(f"Held-out RMSE: {error:.3f}; always guessing the mean gives {baseline:.3f}")
    title = f"Matrix factorisation: {options.trainers} trainers, {options.daemons} daemons"
    common.write_results(options.out, title, ("epoch", "RMSE"), curves, rmse=error, rmse_of_the_mean=baseline)


if __name__ == "__main__":
    common.run(main)
