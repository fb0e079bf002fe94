"""The likeliest mistakes in a step are answered with what to do next."""

import numpy as np
import pytest

import momentumd as md
from tests.support import refused

ONES, RULE = np.ones(4, "float32"), md.Momentum(lr=0.1)


@pytest.mark.parametrize(
    ("grads", "advice"),
    [
        ({"w": np.ones(4)}, r"convert it with \.astype\('float32'\)"),
        ({"w": None}, "leave it out"),
        ({"W": ONES}, r"use its names, such as \['w'\]"),
    ],
)
def test_wrong_gradient_says_how_to_mend_it(auto_client, name, grads, advice):
    with refused(md.InvalidArgument, match=advice):
        auto_client.parameters(name, {"w": ONES}, rule=RULE).step(grads)


def test_unknown_name_says_how_to_list_and_to_create(auto_client, name):
    with refused(md.NotFound, match="`momentumd variables` lists them.*would create it"):
        auto_client.parameters(name)


def test_lone_trainer_in_a_round_is_told_how_to_close_it(auto_client, name):
    group = auto_client.parameters(name, {"w": ONES}, rule=RULE, rounds=md.Rounds(1))
    group.step({"w": ONES})  # So that no compiling eats into the short wait.
    group.configure(rounds=md.Rounds(2, timeout_s=3))
    with refused(md.DeadlineExceeded, match="1 of 2.*; start the other trainers, or give the rounds a quorum"):
        group.step({"w": ONES})
