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
        outer = client.parameters("diloco", large, rule=rule, rounds=md.Rounds(4), device="/job:ps/task:0")
        ranker = client.parameters("ranker", small, rule=rule, device="/job:ps/task:1")
        items = client.table("items", 600_000, 64, rule=rule, device="/cpu:0")
        for trainers in (TRAINERS, TRAINERS, TRAINERS[:3]):
            for trainer in trainers:
                outer.push(large, trainer_id=trainer, wait=False)
            if trainers is TRAINERS:
                outer.pull(newer_than=outer.version)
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
