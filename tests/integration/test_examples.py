"""The examples run as their users run them, and learn."""

import json
import subprocess
import sys
import zlib
from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas
import pytest
import rdata
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from examples import diloco
from examples.ratings import load_ratings
from tests.integration.diloco_reference import train_reference

ROOT = Path(__file__).parents[2]


def run_example(name, out, *flags):
    command = [sys.executable, "-m", f"examples.{name}", "--out", out, *flags]
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((out / "report.json").read_text())


@pytest.fixture(scope="module")
def diloco_flags(tmp_path_factory):
    """For a tiny, untrained GPT-2 that reads the start of the default text byte by byte."""
    folder = tmp_path_factory.mktemp("tiny-gpt2")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text.txt").write_text(diloco.load_text(None)[:40_000])
    sizes = "--rounds 8 --inner-steps 5 --batch-size 4 --length 32 --lr 0.001"
    return ["--model", str(folder), "--text", str(folder / "text.txt"), *sizes.split()]


@pytest.fixture(scope="module")
def undisturbed(diloco_flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("diloco")
    return run_example("diloco", out, *diloco_flags), out / "model"


def test_diloco_matches_one_process_and_its_export_loads_in_transformers(diloco_flags, undisturbed):
    report, export = undisturbed
    model, loading = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(loading.values())
    options = diloco.parse(diloco_flags)
    training, held_out = diloco.load_sequences(options, AutoTokenizer.from_pretrained(export))
    reference = train_reference(options, training)
    # Adam magnifies the rounding in a gradient that should be zero, as that of the keys' bias is.
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=2e-4)
    assert report["held_out_loss"] == pytest.approx(diloco.held_out_loss(reference, held_out), rel=1e-5)
    assert report["held_out_loss"] < 0.75 * report["curves"]["held out"]["0"]


def test_diloco_survives_the_death_of_a_trainer_and_a_daemon(diloco_flags, undisturbed, tmp_path):
    report = run_example("diloco", tmp_path, *diloco_flags, "--crash")
    assert report["restarted"] == ["trainer 0", "daemon 1"]
    assert report["held_out_loss"] == pytest.approx(undisturbed[0]["held_out_loss"], rel=0.02)


def test_diloco_takes_the_options_for_thin_links_and_survives_a_crash(diloco_flags, tmp_path):
    flags = "--compression int4 --fragments 2 --overlap-steps 1 --inner-seconds 60 --max-lateness 1 --clip-each 100"
    report = run_example("diloco", tmp_path, *diloco_flags, *flags.split(), "--crash")
    assert report["restarted"] == ["trainer 0", "daemon 1"]
    assert report["held_out_loss"] < 0.8 * report["curves"]["held out"]["0"]


def test_fedavgm_learns_the_digits(tmp_path):
    assert run_example("fedavgm", tmp_path)["accuracy"] > 0.93


def test_recommender_learns_tastes_that_biases_cannot_explain(tmp_path):
    random = np.random.default_rng(0)
    scores = 3 + random.standard_normal((60, 2)) @ random.standard_normal((2, 50))
    lines = [f"{score:.2f},film {item},u{user}" for (user, item), score in np.ndenumerate(scores)]
    (tmp_path / "own.csv").write_text("\n".join(["Rating,Item,User", *lines]))
    flags = "--epochs 6 --batch-size 64 --lr 0.5 --penalty 0.01"
    report = run_example("recommender", tmp_path, "--csv", tmp_path / "own.csv", *flags.split())
    assert report["rmse"] < 0.5 * report["rmse_of_the_mean"]


def test_ratings_are_read_from_an_r_packages_database(tmp_path):
    frame = pandas.DataFrame(
        {"s": pandas.Categorical(["2", "1"]), "d": pandas.Categorical(["7", "7"]), "y": [5.0, 3.0]}
    )
    data = tmp_path / "data"
    data.mkdir()
    rdata.write_rds(tmp_path / "frame.rds", frame, compression=None)
    raw = (tmp_path / "frame.rds").read_bytes()
    entry = len(raw).to_bytes(4, "big") + zlib.compress(raw)
    (data / "Rdata.rdb").write_bytes(b"other" + entry)
    rdata.write_rds(data / "Rdata.rdx", {"variables": {"InstEval": np.array([5, len(entry)], np.int32)}})
    ratings, names = load_ratings(Namespace(csv=None, lme4=tmp_path))
    assert ([each.tolist() for each in ratings], names) == ([[1, 0], [0, 0], [5, 3]], (["1", "2"], ["7"]))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_stream_is_learnt_in_the_order_of_time_and_served_from_a_follower(tmp_path, suffix):
    random = np.random.default_rng(0)
    users, times = random.integers(0, 50, 8000), pandas.date_range("2024-01-01", periods=8000, freq="h")
    items = [f"item {user % 10}/{random.integers(3)}" for user in users]
    frame = pandas.DataFrame({"Time": times, "User": [f"u{user}" for user in users], "Item": items}).sample(
        frac=1, random_state=0
    )
    getattr(frame, f"to_{suffix}")(tmp_path / f"own.{suffix}", index=False)
    report = run_example(
        "stream", tmp_path, "--events", tmp_path / f"own.{suffix}", "--max-rows", 500, "--batch-size", 50
    )
    assert report["auc"]["keys"] > 0.9
    assert report["keys"]["rows"] == 500 < report["keys"]["admitted"]
