"""The DiLoCo benchmark counts the bytes and the time that it says it does."""

import dataclasses

import pytest

from benchmarks import diloco_bytes, diloco_codecs, diloco_loss, diloco_share, forks
from benchmarks.diloco_share import Span, away_s, computing_s
from benchmarks.diloco_work import Replay, count_of, initial, sample_of
from benchmarks.workloads import WrongResult

SHAPES = {f"layer{index}": (256, 256) for index in range(4)}


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    yield
    forks.stop_server()


@pytest.mark.parametrize(("compression", "bits"), [("float32", 32), ("int4", 4)])
def test_a_round_is_counted_as_one_copy_up_and_one_down(compression, bits):
    replay = Replay(SHAPES, 2, diloco_bytes.WARM_UP_ROUNDS + diloco_bytes.COUNTED_ROUNDS)
    payload_bytes = 2 * count_of(SHAPES) * bits / 8
    assert payload_bytes < diloco_bytes.round_bytes(SHAPES, 2, compression, replay) < 1.2 * payload_bytes


def test_every_compression_has_its_codecs_timed():
    assert set(diloco_codecs.measure(quick=True)) == set(diloco_bytes.COMPRESSIONS) - {"float32"}


def test_plain_rounds_wait_for_the_link():
    case = diloco_share.CASES["plain"].shortened()
    on_link_s = 2 * 4 * count_of(SHAPES) / diloco_share.LINK.bytes_per_s
    found = diloco_share.measure_case(case, SHAPES)
    assert found["pass_s"] > case.pass_s + on_link_s
    assert 0 < found["computing"] < 1


def test_a_killed_trainer_is_away_and_a_slow_one_is_counted():
    case = dataclasses.replace(diloco_share.CASES["uneven"].shortened(), trainers=3)
    found = diloco_share.measure_case(case, SHAPES)
    assert 0 < found["computing"] < found["while_present"] <= 1
    assert found["slow_counted"] > 0


def test_steps_count_only_inside_the_window_and_until_a_kill():
    starts_s, kills_s, window = [0, 2, 4, 9], [4.5], Span(1, 10)
    assert computing_s(starts_s, 2, kills_s, window) == 1 + 2 + 0.5 + 1
    assert away_s(starts_s, kills_s, window) == 4.5


def test_a_trainer_that_never_returns_is_away_once():
    assert away_s([0], [2, 5], Span(0, 10)) == 8


def test_values_that_never_moved_are_noticed():
    replay = Replay(SHAPES, trainers=2, rounds=1)
    for check in (replay.require_equal, replay.require_nearer):
        with pytest.raises(WrongResult):
            check("idle", [sample_of(initial(SHAPES))])


def test_the_loss_benchmark_trains_through_its_relays_and_judges_its_targets(tmp_path):
    text = diloco_loss.Text.load()
    curves = {
        name: [diloco_loss.run_once(diloco_loss.MODES[name].options, 0, 10, text)] for name in ("float32", "sparse")
    }
    exact, sparse = diloco_loss.table_of(curves).rows
    assert float(exact[4]) < 0.7 * curves["float32"][0][0][1]
    assert float(sparse[1]) < float(exact[1]) / 5
    assert sparse[-1].endswith("MISSED")  # Ten rounds are far too few.
    diloco_loss.draw(curves, tmp_path / "loss.png")
    assert (tmp_path / "loss.png").stat().st_size
