"""A trainer for tests to drive from another machine: for each line that it reads, each transport takes one step."""

import json
import sys

import numpy as np

import momentumd as md

SIZE = 600_000  # Enough to be split over every task.


def main(transports):
    ones = {"w": np.ones(SIZE, "float32")}
    clients = [md.connect(transport=each) for each in transports]
    groups = [each.parameters("model", ones, rule=md.Momentum(lr=0.1, momentum=0.9)) for each in clients]
    for _ in sys.stdin:
        values = [group.step(ones) for group in groups][-1]
        report = {
            "version": values.version,
            "values": np.unique(values["w"]).tolist(),
            "shards": len(groups[0].devices["w"]),
            "routes": [[route.transport for route in each.transports().values()] for each in clients],
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
