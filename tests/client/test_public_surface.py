"""The names, arguments and flags that programs are written against. They may gain more, but none may go."""

import inspect
import json

import numpy as np
import pytest

import momentumd as md
from scripts.references.commands import COMMANDS, arguments_of
from tests.support import device_name, refused
from tests.support.daemons import cli, cli_json, fetch, metrics_port

CALLS = """
connect(target=None, *, cluster=None, timeout_s=60, token=None, tls=None, transport="auto", trainer_id=None)
Client.list_devices(device_type=None)
Client.shutdown_tpu_system()
Client.initialize_tpu_system()
Client.save(name=None)
Client.restore(name)
Client.delete(name)
Client.variable(name, initial=None, *, device=None)
Client.resource_apply_momentum(var, accum, lr, grad, momentum, use_locking=False, use_nesterov=False)
Client.resource_sparse_apply_momentum(var, accum, lr, grad, indices, momentum, use_locking=False, use_nesterov=False)
Client.parameters(name, initial=None, *, rule=None, rules=None, device=None, rounds=None)
Client.table(name, rows=None, dim=None, *, rule=None, init="zeros", init_scale=0.05, seed=0, device=None)
Variable.read()
Variable.assign(value)
Group.step(grads, *, lr=None, weight=1.0, out=None)
Group.push(grads, *, lr=None, weight=1.0, trainer_id=None, base_version=None, wait=True)
Group.pull(*, out=None, newer_than=None)
Group.round()
Group.configure(*, rule=None, rounds=None, reset_slots=False)
Table.gather(ids)
Table.push(ids, grads, *, lr=None)
Table.assign(ids, values)
Table.configure(*, rule=None, reset_slots=False)
TLS(ca, cert, key)
Momentum(lr, momentum=0.9, nesterov=False, form="tensorflow", weight_decay=0.0)
Adagrad(lr=0.01, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10)
Adam(lr=0.001, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False)
AdamW(lr=0.001, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, amsgrad=False)
FedAdam(lr=0.01, betas=(0.9, 0.99), tau=0.001, initial_accumulator_value=None)
Yogi(lr=0.01, betas=(0.9, 0.99), tau=0.001, initial_accumulator_value=None)
RMSprop(lr=0.01, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False)
Lion(lr=0.0001, betas=(0.9, 0.99), weight_decay=0)
Custom(name, lr, arguments={})
Average()
Rounds(size, quorum=None, grace_s=30, timeout_s=3600)
"""
PROMISED = dict(line.removesuffix(")").split("(", 1) for line in CALLS.strip().splitlines())
SERVE_FLAGS = """--server-def --cluster --job --task --slurm --listen --metrics-port --emulate --emulate-memory
    --memory-limit --daemon-jobs --allow-peer --checkpoint-root --state-dir --durability --tls-cert --tls-key --tls-ca
    --token-file --insecure"""
FLAGS = {
    "serve": SERVE_FLAGS,
    "check": SERVE_FLAGS + " --json",
    "up": "--jobs",
    **dict.fromkeys(["devices", "status", "variables", "shutdown-tpu"], "--target --json"),
    **dict.fromkeys(["save", "backups", "restore"], "--target"),
    "export": "--target --out",
    "stop": "--target --all",
}
ERRORS = """InvalidArgument NotFound FailedPrecondition ResourceExhausted Unavailable DeadlineExceeded Unauthenticated
    PermissionDenied DataLoss"""
ONES = np.ones(4, "float32")


def parameters_of(module, path):
    for name in path.split("."):
        module = getattr(module, name)
    return {name: each for name, each in inspect.signature(module).parameters.items() if name != "self"}


@pytest.mark.parametrize("path", PROMISED)
def test_arguments_keep_their_names_places_and_defaults(path):
    found, promised = parameters_of(md, path), inspect.signature(eval(f"lambda {PROMISED[path]}: None")).parameters
    for place, each in enumerate(promised.values()):
        assert each.kind is each.KEYWORD_ONLY or (list(found)[place], found[each.name].kind) == (each.name, each.kind)
        assert each.default in (each.empty, found[each.name].default)
    assert all(each.default is not each.empty for name, each in found.items() if name not in promised)
    if "." in path:
        assert "timeout_s" in found
    if "." in path or path == "connect":
        in_order = [name for name, each in found.items() if each.kind is not each.KEYWORD_ONLY]
        assert list(parameters_of(md.aio, path))[: len(in_order)] == in_order


@pytest.mark.parametrize("name", ERRORS.split())
def test_errors_have_their_grpc_code_and_a_reason(name):
    error = getattr(md, name)("message")
    assert isinstance(error, md.Error) and error.reason
    assert error.code.name.replace("_", "") == name.upper()


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    assert set(FLAGS[command].split()) <= {each.flag for each in arguments_of(COMMANDS[command])}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_its_variable(command):
    for parameter in inspect.signature(COMMANDS[command]).parameters.values():
        for info in getattr(parameter.annotation, "__metadata__", ()):
            if str(info.default).startswith("--"):
                assert info.envvar == "MOMENTUMD_" + info.default[2:].upper().replace("-", "_")


def test_one_program_uses_the_whole_surface(tmp_path):
    options = {"emulate": {"gpu": 1, "tpu": 2}, "state_dir": tmp_path / "state", "args": ["--metrics-port", "0"]}
    with md.LocalCluster(**options) as cluster, md.connect(f"grpc://{cluster.target}", trainer_id="a") as client:
        assert cluster.addresses == {"ps": [cluster.target]}
        use_devices(client)
        use_variables(client)
        use_groups_and_tables(client)
        for path in ("/", "/metrics", "/healthz", "/readyz", "/targets"):
            assert fetch(metrics_port(cluster.log()), path).status == 200
        use_commands({"MOMENTUMD_TARGET": cluster.target}, tmp_path)


def use_devices(client):
    (gpu,) = client.list_devices()
    assert (gpu.name, gpu.short_name, gpu.type, gpu.emulated) == (device_name(0, "GPU:0"), "gpu:0", "gpu", True)
    assert (gpu.memory_limit_bytes, gpu.memory_used_bytes) == (1024 << 20, 0)
    assert [each.short_name for each in client.list_devices("TPU")] == ["tpu:0", "tpu:1"]
    assert client.shutdown_tpu_system() is True
    client.initialize_tpu_system()


def use_variables(client):
    var = client.variable("var", ONES, device="/gpu:0")
    accum = client.variable("accum", ONES, device=var.device)
    assert (var.name, var.device, var.shape, var.dtype) == ("var", device_name(0, "GPU:0"), (4,), "float32")
    accum.assign(0 * ONES)
    client.resource_apply_momentum(var, accum, 0.1, ONES, 0.9)
    client.resource_sparse_apply_momentum(var, accum, 0.1, ONES[:1], [0], 0.9)
    assert var.read() == pytest.approx([0.71, 0.9, 0.9, 0.9])
    client.delete("accum")
    with refused(md.NotFound):
        client.variable("accum")


def use_groups_and_tables(client):
    model = client.parameters("model", {"w": ONES}, rule=md.Momentum(lr=0.1), device="cpu:0")
    values = model.step({"w": ONES})
    assert (values["w"], values.version, model.version) == (pytest.approx(0.9 * ONES), 1, 1)
    client.save("one")
    model.configure(rule=md.Average(), rounds=md.Rounds(2), reset_slots=True)
    model.push({"w": 0.1 * ONES}, wait=False)
    assert (model.round().version, model.round().arrived, model.round().missing) == (1, ["a"], [])
    model.push({"w": 0.5 * ONES}, weight=3, trainer_id="b", base_version=1, wait=False)
    assert model.pull(newer_than=1)["w"] == pytest.approx(0.5 * ONES) and model.applied
    client.restore("one")
    assert model.pull()["w"] == pytest.approx(0.9 * ONES)

    table = client.table("table", 10, 4, rule=md.Momentum(lr=0.1), dtype="float32", device="cpu:0")
    table.assign([3], [ONES])
    table.push([3], [ONES], lr=0.5)
    assert table.gather([3, 4]).tolist() == [[0.5] * 4, [0] * 4]


def use_commands(env, folder):
    assert {each["name"] for each in cli_json("variables", env=env)} == {"var", "model", "table"}
    assert len(cli_json("devices", env=env)) == 4
    assert device_name(0).removesuffix("/device:CPU:0") in json.dumps(cli_json("status", env=env))
    assert cli("save", "two", env=env).returncode == 0
    assert [each["name"] for each in cli_json("backups", env=env)] == ["one", "two"]
    assert "restored table" in cli("restore", "two", env=env).stdout
    assert cli("export", "model", "--out", folder / "model", env=env).returncode == 0 and (folder / "model").exists()
    assert cli_json("shutdown-tpu", env=env)["success"]
    assert "is stopping" in cli("stop", "--all", env=env).stdout
