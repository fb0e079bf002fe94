"""momentumd.jax takes and gives pytrees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import momentumd as md
import momentumd.jax as mdj
from tests.support import refused, together

TRAINERS = 4


class Layer(NamedTuple):
    kernel: jax.Array
    bias: jax.Array


def network(seed=0):
    random = np.random.default_rng(seed)
    return {"layers": [Layer(random.normal(size=shape), np.zeros(shape[1])) for shape in [(5, 8), (8, 2)]], "no": None}


@jax.jit
@jax.grad
def gradients(params, inputs):
    first, second = params["layers"]
    outputs = jnp.tanh(inputs @ first.kernel + first.bias) @ second.kernel + second.bias
    return jnp.square(outputs - inputs[:, :2]).mean()


def test_four_trainers_in_rounds_match_one_process_on_the_joined_batch(cluster, connect, name):
    batches = np.random.default_rng(1).standard_normal((10, TRAINERS, 4, 5), np.float32)
    options = {"rule": md.Momentum(0.1), "rounds": md.Rounds(TRAINERS)}
    models = [mdj.Parameters(connect(cluster.target), name, network(seed), **options) for seed in range(TRAINERS)]

    def train(index):
        params = models[index].pull()
        for batch in batches:
            params = models[index].step(gradients(params, batch[index]))
        return params

    first, *others = together(TRAINERS, train)
    expected = jax.tree.map(jnp.asarray, network())
    velocity = jax.tree.map(jnp.zeros_like, expected)
    for batch in batches:
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients(expected, batch.reshape(-1, 5)))
        expected = jax.tree.map(lambda w, v: w - 0.1 * v, expected, velocity)
    jax.tree.map(lambda got, wanted: np.testing.assert_allclose(got, wanted, atol=1e-5), first, expected)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)


def test_leaves_keep_their_dtypes_and_placement_and_are_named_by_path(auto_client, name):
    placed = jax.device_put(jnp.ones(2, jnp.bfloat16), jax.devices()[0])
    model = mdj.Parameters(auto_client, name, {"a": [Layer(placed, 1.0)], "count": 3}, rule=md.Momentum(0.5))
    assert set(model.group.devices) == {"a/0/kernel", "a/0/bias", "count"}
    grads = jax.grad(lambda tree: tree["a"][0].kernel.sum(), allow_int=True)(model.pull())
    tree = model.step(grads)
    kernel = tree["a"][0].kernel
    assert (kernel.dtype, kernel.tolist(), kernel.committed) == (jnp.bfloat16, [0.5, 0.5], True)
    assert (tree["count"].dtype, tree["count"].item(), tree["count"].committed) == (jnp.int32, 3, False)


def test_state_is_averaged_beside_gradients(auto_client, name):
    initial = {"params": jnp.ones(1), "state": {"variance": jnp.ones(1), "count": 0, "mask": -jnp.inf}}
    options = {"rule": md.Momentum(0.5), "rules": {"state/*": md.Average()}, "rounds": md.Rounds(2)}
    model = mdj.Parameters(auto_client, name, initial, **options)
    model.pull()
    for trainer, variance in (("a", 0.25), ("b", 0.75)):
        state = {"variance": jnp.full(1, variance), "count": 5, "mask": -jnp.inf}
        model.push({"params": jnp.ones(1)}, local={"state": state}, trainer_id=trainer, wait=False)
    tree = jax.tree.map(lambda leaf: leaf.item(), model.pull(newer_than=0))
    assert tree == {"params": 0.5, "state": {"variance": 0.5, "count": 5, "mask": -np.inf}}


def test_a_local_step_survives_the_donation_of_its_start(auto_client, name):
    model = mdj.Parameters(auto_client, name, jnp.ones(4096), rule=md.Momentum(0.7, nesterov=True))
    local = jax.jit(lambda values: values - 0.3, donate_argnums=0)(model.pull())
    assert np.asarray(model.step(local=local)) == pytest.approx(0.601)


def test_mistakes_are_named(auto_client, name):
    model = mdj.Parameters(auto_client, name, {"w": jnp.ones(2)}, rule=md.Momentum(0.1))
    with refused(md.FailedPrecondition, "PULL_NEEDED"):
        model.step(local={"w": jnp.ones(2)})
    tree = model.pull()
    with refused(md.InvalidArgument, match="outside jit"):
        jax.jit(model.step)(tree)
    with refused(md.InvalidArgument, "SHAPE_MISMATCH"):
        model.step(local={"w": jnp.ones(1)})
    with refused(md.InvalidArgument, match="both"):
        model.step(tree, local=tree)
    with refused(md.InvalidArgument, "BAD_NAME"):
        mdj.Parameters(auto_client, name, {"a/b": 1.0, "a": {"b": 2.0}})


def test_tables_are_gathered_and_pushed_as_trees(auto_client, name):
    tables = {key: auto_client.table(f"{name}/{key}", 5, 2, rule=md.Momentum(1.0)) for key in "ab"}
    ids = {"a": jnp.array([[1, 1]]), "b": jnp.array([4])}
    mdj.push(auto_client, tables, ids, jax.tree.map(jnp.ones_like, mdj.gather(auto_client, tables, ids)))
    rows = jax.tree.map(lambda leaf: leaf.tolist(), mdj.gather(auto_client, tables, ids))
    assert rows == {"a": [[[-2, -2], [-2, -2]]], "b": [[-1, -1]]}
