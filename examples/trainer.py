"""One trainer of the digit classifier, for a cluster that a scheduler has started.

    sbatch deploy/slurm/train.sbatch python -m examples.trainer

It finds the cluster and its keys in the environment. Start as many as you like.
"""

import argparse
import os
import sys

import numpy as np

import momentumd as md
from examples import digits
from examples.common import count, run


def train(client: md.Client, data: digits.Digits, steps: int) -> None:
    # The first trainer to come creates the group, and the others attach to it.
    model = client.parameters("digits", digits.initial_weights(), rule=digits.RULE)
    random, weights = np.random.default_rng(os.getpid()), model.pull()
    for _ in range(steps):
        batch = random.choice(len(data.labels), digits.BATCH_SIZE, replace=False)
        weights = model.step(digits.cross_entropy_gradients(weights, data.images[batch], data.labels[batch]))


def report(client: md.Client, held_out: digits.Digits) -> bool:
    """Prints how the model does, and says whether that is good enough."""
    weights = client.parameters("digits").pull()
    accuracy = np.mean(digits.forward(weights, held_out.images)[1].argmax(axis=1) == held_out.labels)
    print(f"accuracy {accuracy:.1%} after {weights.version} updates", flush=True)
    return accuracy >= 0.9


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.trainer", description="Train on a running cluster.")
    parser.add_argument("--steps", type=count, default=400, help="for this trainer")
    steps = parser.parse_args().steps
    training, held_out = digits.load_data()
    with md.connect() as client:
        train(client, training, steps)
        sys.exit(0 if report(client, held_out) else 1)


if __name__ == "__main__":
    run(main)
