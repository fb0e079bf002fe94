"""State that needs the operator's rules: it comes back with them, and is refused by name without them."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import momentumd as md
from momentumd._backups.files import folder_parts
from momentumd._backups.saved_objects import objects_of
from momentumd_protos.v1.request_pb2 import Op, Request
from tests.support import own_rules, refused
from tests.support.arrays import ones, random
from tests.support.daemons import assert_bad_configuration, cli, rpc, tf_config
from tests.support.durable_tasks import Task, Trainee, assert_all_same
from tests.support.rule_models import OWN_RULES, Model

SIGNUM = md.Custom("signum", 0.125)
CORRECTED = md.Custom("corrected", 0.1, {"eps": 0.01})
EMULATED = ("--emulate", "gpu=1")
# No traced rule is known to fail in a compiler, so this module has its daemon spoil the trace.
UNCOMPILABLE = """
from momentumd_server.tracing import functions, modules

def broken(w, g):
    return w - g

def _spoiled(name, function):
    definition, trace = functions.trace_rule(name, function)
    return definition, trace._replace(operations=[*trace.operations, ("plane", 99)])

modules.trace_rule = _spoiled
"""


@pytest.fixture
def changed_rules(tmp_path):
    """The flags for a module in which `signum` has another default."""
    path = tmp_path / "changed.py"
    path.write_text(Path(own_rules.__file__).read_text().replace("beta=0.9", "beta=0.8"))
    return ["--rules", path]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def journals(*folders):
    return [path.read_bytes() for folder in folders for path in sorted(folder.glob("journal/*.journal"))]


def assert_start_refused(task, flags, *mentions):
    before = contents(task.folder)
    done = cli("serve", "--state-dir", task.folder, *flags, env=tf_config({"ps": [task.address]}))
    assert_bad_configuration(done, *mentions)
    assert contents(task.folder) == before


@pytest.mark.parametrize("device", ["/cpu:0", "/gpu:0"])
def test_a_kill_loses_neither_slots_nor_steps(own_task, connect, device):
    task = own_task(*OWN_RULES, *EMULATED)
    client = connect(task.address)
    rules = [CORRECTED, md.Custom("everything", 0.125), md.Yogi()]
    trainees = [Trainee(client, f"before/{index}", device, rule=rule) for index, rule in enumerate(rules)]
    for trainee in trainees:
        trainee.train()
    client.save()
    for trainee in trainees:
        trainee.train()
    task.restart()
    for index, (trainee, rule) in enumerate(zip(trainees, rules, strict=True)):
        twin = Trainee(client, f"after/{index}", device, rule=rule)
        twin.train()
        assert_all_same(trainee.read(), twin.train())
        assert_all_same(trainee.train(), twin.train())


def test_a_kill_loses_nothing_of_rounds_or_of_a_table_with_keys(own_task, connect):
    task = own_task(*OWN_RULES)
    client, model = connect(task.address), Model(CORRECTED, np.zeros((2, 3)))
    group = client.parameters("group", {"w": np.zeros((2, 3), np.float32)}, rule=CORRECTED, rounds=md.Rounds(1))
    table = client.table("table", dim=3, keys="str", rule=CORRECTED)
    for seed in range(4):
        if seed == 2:
            task.restart()
        model.step(grad := random((2, 3), "float32", seed=seed))
        table.push(["a", "b"], grad)
        model.assert_matches(group.step({"w": grad})["w"])
        model.assert_matches(table.gather(["a", "b"]))


@pytest.mark.parametrize("ending", [Task.kill, Task.stop], ids=["journal", "snapshot"])
def test_a_directory_whose_rule_is_missing_or_changed_is_refused_untouched(own_task, connect, changed_rules, ending):
    task = own_task(*OWN_RULES)
    group = connect(task.address).parameters("model", {"w": ones(2)}, rule=SIGNUM)
    group.step({"w": ones(2)})
    ending(task)
    assert_start_refused(task, [], "group 'model'", "no rule 'signum'", "--rules")
    assert_start_refused(task, changed_rules, "group 'model'", "'signum'", "another function")
    task.start()
    assert group.pull()["w"].tolist() == [0.875, 0.875]


def test_a_deleted_object_needs_its_rule_no_longer(own_task, connect):
    task = own_task(*OWN_RULES, *EMULATED)
    client = connect(task.address)
    kept = Trainee(client, "kept", "/cpu:0")
    doomed = [Trainee(client, device, device, rule=CORRECTED) for device in ("/cpu:0", "/gpu:0")]
    client.save()  # Some are in the snapshot, and one only in the journal.
    client.table("keyed", dim=2, keys="int64", rule=SIGNUM).push([7], ones(2)[None])
    for trainee in doomed:
        trainee.train()
        client.delete(trainee.group.name)
        client.delete(trainee.table.name)
    client.delete("keyed")
    expected = kept.train()
    task.kill()
    task.flags = EMULATED
    task.start()
    assert_all_same(kept.read(), expected)


def test_a_reconfigured_object_needs_its_old_rule_only_for_updates_in_the_journal(own_task, connect):
    task = own_task(*OWN_RULES)
    client = connect(task.address)
    saved, journaled = (client.parameters(name, {"w": ones(1)}, rule=SIGNUM) for name in ("saved", "journaled"))
    saved.step({"w": ones(1)})
    client.save()
    journaled.step({"w": ones(1)})
    for group in (saved, journaled):
        group.configure(rule=md.Momentum(0.5))
        group.step({"w": ones(1)})
    task.kill()
    assert_start_refused(task, [], "group 'journaled'", "earlier rule", "'signum'")
    task.start()
    assert task.stop() == 0
    task.flags = ()
    task.start()
    assert [group.pull()["w"].item() for group in (saved, journaled)] == [0.375, 0.375]


def test_an_update_that_is_in_the_snapshot_needs_no_rule(own_task, connect):
    task = own_task(*OWN_RULES)
    client = connect(task.address)
    group = client.parameters("model", {"w": ones(1)}, rule=SIGNUM)
    group.step({"w": ones(1)})
    client.save()
    group.configure(rule=md.Momentum(0.5))
    group.step({"w": ones(1)})
    task.kill()
    task.flags = ()
    task.start()
    assert group.pull()["w"].item() == 0.375


@pytest.mark.parametrize("reason", ["UNKNOWN_RULE", "RULE_CHANGED"])
def test_tasks_that_differ_in_a_rule_refuse_it_with_nothing_journaled(
    daemons, connect, tmp_path, changed_rules, reason
):
    addresses, folders = [daemons.address(), daemons.address()], [tmp_path / "0", tmp_path / "1"]
    for index, flags in enumerate([OWN_RULES, changed_rules if reason == "RULE_CHANGED" else []]):
        daemons.serve("--state-dir", folders[index], *flags, env=tf_config({"ps": addresses}, index=index))
    client = connect(addresses[0])
    table = client.table("live", 4, 2, rule=md.Momentum(0.5))
    assert len(set(table.devices)) == 2
    before = journals(*folders)
    for attempt in (lambda: client.table("new", 4, 2, rule=SIGNUM), lambda: table.configure(rule=SIGNUM)):
        with pytest.raises(md.FailedPrecondition, match=r"(?=.*task:1).*'signum'") as caught:
            attempt()
        assert caught.value.reason == reason
    assert journals(*folders) == before
    assert client.table("live").rule == md.Momentum(0.5)


def test_a_task_checks_a_creation_that_no_master_has_seen(own_task, connect):
    task = own_task(*OWN_RULES)
    connect(task.address).table("live", 4, 2, rule=SIGNUM)
    (manifest,) = rpc(task.address, "ListObjects").manifests
    manifest.id = "another"
    manifest.spec.buckets[0].rule.custom.definition.slots = 0
    before = journals(task.folder)
    with refused(md.FailedPrecondition, "RULE_CHANGED"):
        rpc(task.address, "Execute", request=Request(ops=[Op(kind=Op.CREATE, manifest=manifest, writes=[{}])]))
    assert journals(task.folder) == before


def test_a_rule_that_does_not_compile_is_refused_with_nothing_journaled(own_task, connect, tmp_path):
    (tmp_path / "broken.py").write_text(UNCOMPILABLE)
    task = own_task("--rules", tmp_path / "broken.py", *EMULATED)
    client, rule = connect(task.address), md.Custom("broken", 1)
    groups = [client.parameters(each, {"w": ones(1)}, rule=md.Average(), device=each) for each in ("/cpu:0", "/gpu:0")]
    before = journals(task.folder)
    for group in groups:
        with pytest.raises(md.FailedPrecondition, match="the rule 'broken' does not compile"):
            group.configure(rule=rule)
    for options in ({"rows": 2, "device": "/cpu:0"}, {"rows": 2, "device": "/gpu:0"}, {"keys": "str"}):
        with refused(md.FailedPrecondition, "RULE_NOT_COMPILED"):
            client.table("table", dim=2, rule=rule, **options)
    assert journals(task.folder) == before
    assert [group.step({"w": ones(1)})["w"].item() for group in groups] == [0, 0]


def test_a_backup_is_read_without_its_rule_and_restored_only_with_it(own_task, daemons, connect, tmp_path):
    task, copy = own_task(*OWN_RULES), tmp_path / "copies/copy"
    client, model = connect(task.address), Model(CORRECTED, ones(3))
    group = client.parameters("model", {"w": ones(3)}, rule=CORRECTED)
    first, second = (random((3,), "float32", seed=seed) for seed in (1, 2))
    group.step({"w": first})
    model.step(first)
    client.save("copy", out=copy)
    assert cli("export", "model", "--target", task.address, "--out", tmp_path / "model.safetensors").returncode == 0
    model.assert_matches(load_file(tmp_path / "model.safetensors")["w"])
    (part,) = folder_parts(copy, 30)
    assert [each.manifest.spec.buckets[0].planes for each in objects_of([part])] == [3]

    plain = connect(daemons.standalone().address)
    live = plain.parameters("model", {"w": ones(3)})
    with pytest.raises(md.FailedPrecondition, match=r"nothing was restored.*no rule 'corrected'"):
        plain.restore(source=copy, in_place=True)
    assert live.pull()["w"].tolist() == [1, 1, 1]

    group.step({"w": first})
    client.restore(source=copy)
    group.pull()
    model.step(second)
    model.assert_matches(group.step({"w": second})["w"])
