"""The DiLoCo wrapper for Optax gives what one process gives, with Flax's linen and nnx, and over processes."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState

import momentumd as md
import momentumd.jax as mdj
from benchmarks.processes import reserve_port
from tests.integration.adapters.streaming_reference import StreamingReference
from tests.support import refused, together

pytestmark = pytest.mark.filterwarnings("error::momentumd.LoadedWeightsWarning")

INNER_STEPS = 3
INNER = optax.sgd(0.05, 0.5)
OUTER = optax.sgd(0.7, 0.9, nesterov=True)
BATCHES = np.random.default_rng(0).standard_normal((2, 9, 4, 5), np.float32)  # By trainer and step.


@pytest.fixture(scope="module", autouse=True)
def compiled_functions_let_their_optimizers_go():
    yield
    jax.clear_caches()


class Linen(linen.Module):
    @linen.compact
    def __call__(self, inputs):
        return linen.Dense(2)(linen.BatchNorm(use_running_average=False, momentum=0.5)(linen.Dense(3)(inputs)))


def initial(seed=0):
    return Linen().init(jax.random.key(seed), BATCHES[0, 0])


@partial(jax.jit, static_argnums=0)
def update(optimizer, variables, state, inputs):
    def loss(params):
        outputs, changed = Linen().apply(variables | {"params": params}, inputs, mutable=["batch_stats"])
        return jnp.square(outputs - inputs[:, :2]).mean(), changed

    grads, changed = jax.grad(loss, has_aux=True)(variables["params"])
    updates, state = optimizer.update(grads, state, variables["params"])
    return {"params": optax.apply_updates(variables["params"], updates), **changed}, state


def in_one_process(variables, batches):
    outer, states = OUTER.init(variables["params"]), [INNER.init(variables["params"]) for _ in batches]
    for first in range(0, len(batches[0]), INNER_STEPS):
        moved = []
        for index, own in enumerate(batches):
            moved.append(variables)
            for inputs in own[first : first + INNER_STEPS]:
                moved[index], states[index] = update(INNER, moved[index], states[index], inputs)
        mean = jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *moved)
        updates, outer = OUTER.update(jax.tree.map(jnp.subtract, variables["params"], mean["params"]), outer)
        variables = mean | {"params": optax.apply_updates(variables["params"], updates)}
    return variables


def assert_close(tree, expected, atol=1e-5):
    jax.tree.map(lambda got, wanted: np.testing.assert_allclose(got, wanted, rtol=0, atol=atol), tree, expected)


def started(client, name, variables, saved=None, **options):
    diloco = mdj.DiLoCo(client, name, INNER, inner_steps=INNER_STEPS, **options)
    trees = variables, diloco.init(variables["params"])
    return diloco, *diloco.start(*(serialization.from_bytes(trees, saved) if saved else trees))


def train(diloco, variables, state, batches):
    for inputs in batches:
        variables, state = diloco.step(*update(diloco, variables, state, inputs))
    return variables, state


def test_two_linen_trainers_equal_one_process(cluster, connect, name):
    trainers = [started(connect(cluster.target), name, initial(seed)) for seed in range(2)]

    def run(index):
        return trainers[index][0].finish(*train(*trainers[index], BATCHES[index, :7]))[0]

    first, second = together(2, run)
    assert_close(first, second, atol=0)
    assert_close(first, in_one_process(initial(), BATCHES[:, :7]))


def test_a_checkpoint_resumes_in_its_round_and_gives_way_after_it(auto_client, name):
    start = partial(started, auto_client, rounds=md.Rounds(1))
    saved = serialization.to_bytes(trees := train(*start(name, initial()), BATCHES[0, :4]))
    diloco, *resumed = start(name, initial(1), saved)
    variables, _ = train(diloco, *resumed, BATCHES[0, 4:])
    assert_close(variables, in_one_process(initial(), BATCHES[:1]))
    with pytest.warns(md.LoadedWeightsWarning):
        assert_close(start(name, initial(1), saved)[1], variables, atol=0)
    with pytest.warns(md.LoadedWeightsWarning):
        assert_close(diloco.step(*trees)[0], variables, atol=0)
    assert diloco.group.pull().version == 3
    start(f"{name}/new", initial(2))
    start(f"{name}/new", initial(1), saved)
    assert_close(start(f"{name}/new", initial(2))[1], trees[0], atol=0)


def test_streaming_trainers_equal_one_process(cluster, connect, name):
    def flats(variables):
        return {
            str(path): np.array(leaf).reshape(-1) for path, leaf in jax.tree.flatten_with_path(variables["params"])[0]
        }

    options = {"fragments": 3, "overlap_steps": 1}
    trainers = [started(connect(cluster.target), name, initial(seed), **options) for seed in range(2)]
    first, second = together(2, lambda at: trainers[at][0].finish(*train(*trainers[at], BATCHES[at, :7]))[0])
    assert_close(first, second, atol=0)
    reference = StreamingReference(flats(initial()), inner_steps=INNER_STEPS, **options)
    trees = [(initial(), INNER.init(initial()["params"]))] * 2
    leaves, structure = jax.tree.flatten(initial()["params"])
    for step in range(7):
        trees = [update(INNER, *trees[at], BATCHES[at, step]) for at in range(2)]
        reference.after_step(arrays := [flats(variables) for variables, _ in trees])
        for (variables, _), own in zip(trees, arrays, strict=True):
            variables["params"] = structure.unflatten(map(np.reshape, own.values(), map(np.shape, leaves)))
    reference.finish(arrays)
    assert_close(flats(first), arrays[0])


@pytest.mark.parametrize("options", [{}, {"fragments": 3, "overlap_steps": 1}])
@pytest.mark.parametrize("stop", [3, 4])
def test_a_state_dict_keeps_residuals_and_what_is_in_flight(cluster, connect, name, options, stop):
    options = options | {"compression": "int4", "rounds": md.Rounds(1)}
    unbroken, *trees = started(connect(cluster.target), f"{name}/unbroken", initial(), **options)
    expected, _ = unbroken.finish(*train(unbroken, *trees, BATCHES[0]))
    diloco, *trees = started(client := connect(cluster.target), name, initial(), **options)
    template = (*trees, diloco.state_dict(trees[0]))
    trees = train(diloco, *trees, BATCHES[0, :stop])
    checkpoint = (*trees, diloco.state_dict(trees[0]))
    assert jax.tree.map(np.shape, checkpoint) == jax.tree.map(np.shape, template)
    client.close()
    diloco = mdj.DiLoCo(connect(cluster.target), name, INNER, inner_steps=INNER_STEPS, **options)
    trees = diloco.start(*serialization.from_bytes(template, serialization.to_bytes(checkpoint)))
    assert_close(diloco.finish(*train(diloco, *trees, BATCHES[0, stop:]))[0], expected, atol=0)


def test_it_goes_inside_a_train_state_and_optaxs_wrappers(auto_client, name):
    diloco = mdj.DiLoCo(auto_client, name, optax.sgd(1), inner_steps=2, rule=md.Momentum(0.5), rounds=md.Rounds(1))
    accumulating = optax.MultiSteps(optax.chain(optax.clip(1), diloco), 2)
    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(2)}, tx=accumulating)
    with refused(md.FailedPrecondition, match="start"):
        diloco.step(state.params, state)
    params, state = diloco.start(state.params, state)
    for _ in range(4):
        state = jax.jit(TrainState.apply_gradients)(state.replace(params=params), grads={"w": jnp.full(2, 3.0)})
        params, state = diloco.step(state.params, state)
    assert (diloco.group.version, params["w"].tolist()) == (1, [-1, -1])
    params, state = diloco.assign({"w": jnp.ones(2)}, state)
    assert diloco.group.pull()["w"].tolist() == [1, 1]


def test_start_takes_weights_that_are_loaded_after_it(auto_client, name):
    diloco, _, state = started(auto_client, name, initial())
    variables, _ = train(diloco, *diloco.start(initial(1), state), BATCHES[0, :3])
    assert_close(variables, in_one_process(initial(1), BATCHES[:1, :3]))


@pytest.mark.parametrize("steps_saved", [0, 3])
def test_after_a_restore_start_drops_the_abandoned_run(saving_cluster, connect, name, steps_saved):
    client = connect(saving_cluster.target)
    diloco, *trees = started(client, name, initial())
    saved, state = train(diloco, *trees, BATCHES[0, :steps_saved])
    client.save(name)
    trees = train(diloco, saved, state, BATCHES[1, :2])
    client.restore(name)
    diloco.group.pull()
    with refused(md.FailedPrecondition, "RESTORED", match=r"start\(\) again"):
        diloco.sync(*trees)
    with refused(md.FailedPrecondition, match=r"start\(\) again"):
        diloco.sync(*trees)
    assert_close(diloco.start(*trees)[0], saved, atol=0)
    assert_close(started(client, name, initial(1))[1], saved, atol=0)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(5, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, inputs):
        return self.last(self.dropout(self.norm(self.first(inputs))))


@nnx.jit
def nnx_update(model, optimizer, inputs):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(inputs) - inputs[:, :2]).mean())(model))


def test_two_nnx_trainers_take_the_outer_step_on_their_mean(cluster, connect, name):
    def through(call, index):
        variables, optimizers[index].opt_state = call(nnx.state(models[index]), optimizers[index].opt_state)
        nnx.update(models[index], variables)

    def of_kind(kind, model):
        return jax.tree.leaves(nnx.state(model, kind))

    models = [Nnx(nnx.Rngs(seed)) for seed in range(2)]
    dilocos = [mdj.DiLoCo(connect(cluster.target), name, INNER, inner_steps=INNER_STEPS) for _ in models]
    optimizers = [nnx.Optimizer(*each, wrt=nnx.Param) for each in zip(models, dilocos, strict=True)]
    for index, diloco in enumerate(dilocos):
        through(diloco.start, index)
        start = of_kind(nnx.Param, models[index])
        for inputs in BATCHES[index, :INNER_STEPS]:
            nnx_update(models[index], optimizers[index], inputs)
    params, stats = (
        jax.tree.map(lambda a, b: (a + b) / 2, *(of_kind(kind, model) for model in models))
        for kind in (nnx.Param, nnx.BatchStat)
    )
    together(2, lambda index: through(dilocos[index].step, index))
    for model, optimizer in zip(models, optimizers, strict=True):
        assert_close(of_kind(nnx.Param, model), jax.tree.map(lambda w, mean: w - 1.33 * (w - mean), start, params))
        assert_close(of_kind(nnx.BatchStat, model), stats)
        nnx_update(model, optimizer, BATCHES[0, 0])
    assert of_kind(nnx.RngKey, models[0]) != of_kind(nnx.RngKey, models[1])


def test_processes_that_share_arrays_are_one_trainer(cluster, name):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        module = [sys.executable, "-m", "tests.integration.adapters.jax_process"]
        arguments = [cluster.target, name, f"127.0.0.1:{reserve_port(stack)}"]
        options = {"cwd": Path(__file__).parents[3], "env": environment, "stderr": subprocess.PIPE, "text": True}
        processes = [stack.enter_context(subprocess.Popen([*module, *arguments, each], **options)) for each in "01"]
        for process in processes:
            stack.callback(process.kill)
        for process, errors in zip(
            processes, together(2, lambda at: processes[at].communicate(timeout=200)[1]), strict=True
        ):
            assert process.returncode == 0, errors
