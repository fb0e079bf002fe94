"""Train the digit classifier on a running Ray cluster, with daemons and trainers spread over its nodes."""

import argparse
import sys

import ray

import momentumd as md
from examples import digits, trainer
from examples.common import count, run
from momentumd.ray import Access, RayCluster


@ray.remote
def train(access: Access, data: digits.Digits, steps: int) -> None:
    with access.connect() as client:
        trainer.train(client, data, steps)


def crash_in_mid_run(cluster: RayCluster, model: md.Group, after_updates: int, index: int) -> None:
    version = model.pull(newer_than=after_updates).version
    cluster.kill("ps", index)
    print(f"killed /job:ps/task:{index} after {version} updates", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.on_ray", description=__doc__)
    parser.add_argument("--address", default="auto", help="the Ray cluster's")
    parser.add_argument("--daemons", type=count, default=2)
    parser.add_argument("--trainers", type=count, default=2)
    parser.add_argument("--steps", type=count, default=400, help="for each trainer")
    parser.add_argument("--crash", action="store_true", help="kill a daemon in mid-run")
    options = parser.parse_args()

    training, held_out = digits.load_data()
    ray.init(address=options.address)
    with RayCluster({"ps": options.daemons}) as cluster, cluster.connect() as client:
        print("daemons at", *cluster.addresses["ps"], flush=True)
        model = client.parameters("digits", digits.initial_weights(), rule=digits.RULE)
        running = [train.remote(cluster.access, training, options.steps) for _ in range(options.trainers)]
        if options.crash:
            crash_in_mid_run(cluster, model, options.steps // 4, options.daemons - 1)
        ray.get(running)
        learnt = trainer.report(client, held_out)
        print("restarts:", *(cluster.status("ps", index).restarts for index in range(options.daemons)))
    sys.exit(0 if learnt else 1)


if __name__ == "__main__":
    run(main)
