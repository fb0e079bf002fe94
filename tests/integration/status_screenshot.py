"""Takes the screenshot in docs/monitoring.md, of a real cluster: python -m tests.integration.status_screenshot"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import momentumd as md
from tests.integration.test_status_page import chromium
from tests.support.arrays import ones
from tests.support.daemons import metrics_port

PICTURE = Path(__file__).parents[2] / "docs" / "status.png"
WIDTH = 1180
ROUNDS = 24
TRAINERS = ["oslo", "lagos", "lima", "osaka"]


def main():
    os.environ["JAX_PLATFORMS"] = "cpu"
    flags = ["--metrics-port", "0", "--memory-limit", "256MiB", "--emulate-memory", "64MiB"]
    with (
        md.LocalCluster({"ps": 3}, emulate={"gpu": 1}, args=flags) as cluster,
        md.connect(cluster.target) as client,
        tempfile.TemporaryDirectory() as profile,
        chromium(profile) as browser,
    ):
        rule, large, small = md.Momentum(0.1), {"w": ones(7_700_000)}, {"w": ones(2_000_000)}
        rounds = md.Rounds(4, max_lateness=1, clip_each=50_000)
        outer = client.parameters(
            "diloco", large, rule=rule, rounds=rounds, compression="int4", device="/job:ps/task:0"
        )
        ranker = client.parameters("ranker", small, rule=rule, device="/job:ps/task:1")
        items = client.table("items", 600_000, 64, rule=rule, device="/cpu:0")
        for number in range(ROUNDS + 1):
            for trainer, weight in zip(TRAINERS[: 4 if number < ROUNDS else 3], (4, 4, 3, 2), strict=False):
                size = 1000 if (number, trainer) == (ROUNDS - 4, "lima") else 0.3 + 2 / (2 + number)
                base = number - (trainer == "osaka" and number > ROUNDS - 7)
                name = f"{trainer}-2" if base < number else trainer
                outer.push({"w": large["w"] * size}, weight=weight, trainer_id=name, base_version=base, wait=False)
            if number < ROUNDS:
                outer.pull(newer_than=outer.version, held=True)
        browser.get(f"http://127.0.0.1:{metrics_port(cluster.log())}/")
        until_s = time.monotonic() + 5
        while time.monotonic() < until_s:
            ranker.step(small)
            items.push(np.arange(64), np.ones((64, 64), "float32"))
        cluster.kill("ps", 2)
        while "2 of 3" not in browser.title:
            ranker.step(small)
        size = {"width": WIDTH, "height": 600, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        size["height"] = browser.execute_script("return document.documentElement.scrollHeight")
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.save_screenshot(str(PICTURE))


if __name__ == "__main__":
    main()
