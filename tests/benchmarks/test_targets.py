from pathlib import Path

from benchmarks.report import write_docs
from benchmarks.targets import PEERS, TARGETS, Results

SMALL_ON_ONE_HOST = "small: shared memory against the fastest peer"


def verdict(claim: str, results: Results) -> str:
    (target,) = (target for target in TARGETS if target.claim == claim)
    return target.verdict(results)


def small_steps(medians_ms: dict[str, float]) -> Results:
    return {"steps": {"small": {name: {"median_ms": median} for name, median in medians_ms.items()}}}


def test_a_speed_up_is_judged_against_the_fastest_peer() -> None:
    peers = dict.fromkeys(PEERS, 100.0)
    assert verdict(SMALL_ON_ONE_HOST, small_steps(peers | {"shm": 1, "ray": 8.0})) == "met"
    assert verdict(SMALL_ON_ONE_HOST, small_steps(peers | {"shm": 1, "ray": 7.9})) == "MISSED"


def test_a_journal_is_judged_by_its_mean() -> None:
    results = small_steps(dict.fromkeys(PEERS, 100.0))
    for mean_ms, expected in ((20, "met"), (21, "MISSED")):
        results["steps"]["small"]["journal"] = {"median_ms": 1, "mean_ms": mean_ms}
        assert verdict("small: the defaults against the fastest peer", results) == expected


def test_leaving_a_peer_out_cannot_meet_a_target() -> None:
    assert verdict(SMALL_ON_ONE_HOST, small_steps({"shm": 1, "tensorflow": 100})) == "not run"


def test_an_empty_run_meets_nothing() -> None:
    assert {target.verdict({}) for target in TARGETS} == {"not run"}


def test_docs_change_only_between_the_markers(tmp_path: Path) -> None:
    page = tmp_path / "performance.md"
    page.write_text("head\n<!-- results -->\nstale\n<!-- /results -->\ntail\n")
    machine = {"cpu": "a CPU", "cores": 2, "versions": {}}
    write_docs({"command": "bench", "machine": machine, "kernel": {"kernel_ms": 3, "copy_ms": 1}}, page)
    text = page.read_text()
    assert text.startswith("head\n<!-- results -->\n")
    assert text.endswith("<!-- /results -->\ntail\n")
    assert "stale" not in text
    assert "| ≤ 2× | 3.00× | MISSED |" in text


def test_a_run_of_diloco_alone_keeps_the_other_results(tmp_path: Path) -> None:
    page = tmp_path / "performance.md"
    others = "<!-- results -->\nkept\n<!-- /results -->\n"
    page.write_text(others + "<!-- diloco results -->\nstale\n<!-- /diloco results -->\n")
    uneven = {"label": "eight", "pass_s": 21, "computing": 0.89, "while_present": 0.92, "slow_computing": 0.95}
    found = {
        "hold": {"torchft": 300},
        "bytes": {"2": {"float32": 8e6, "int8": 2e6}},
        "codecs": {"int8": {"encode a gradient": 499, "decode a gradient": 2000}},
        "share": {
            "link": {"mbit_per_s": 99.8, "round_trip_ms": 50.5},
            "cases": {"uneven": uneven | {"slow_counted": 0, "slow_weight": 0.07}},
        },
    }
    write_docs({"command": "bench", "machine": {"cpu": "a CPU", "cores": 2, "versions": {}}, "diloco": found}, page)
    text = page.read_text()
    assert text.startswith(others)
    assert "stale" not in text
    assert "| ≥ 3.8× | 4.00× | met |" in text
    assert "| ≥ 500 MB/s | 499 MB/s | MISSED |" in text
    assert "| eight | 21.0 | 89.0% | 92.0% | 95.0% |" in text
    assert "| ≥ 90% | 89.0% | MISSED |" in text
    assert "| > 0 | 0.00 | MISSED |" in text
