"""What the manual names exists. `make lint` checks its generated parts, and tests/integration/docs runs its code."""

import json
import re

import pytest

from scripts.references.commands import COMMANDS, arguments_of
from tests.docs.pages import NOT_RUN, PAGES, REPOSITORY, blocks_of
from tests.support.daemons import assert_bad_configuration, cli, cli_json, run

every_page = pytest.mark.parametrize("page", PAGES)


def anchors_of(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_readme_lists_every_page():
    table = PAGES["README.md"].read_text().partition("## Docs")[2]
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", table)) == PAGES.keys() - {"README.md"}


def test_ci_runs_the_readmes_make_commands():
    targets = re.findall(r"(?m)^make [\w-]+", blocks_of("README.md")[0].code)
    assert targets == ["make demo", "make test"]
    assert set(targets) <= set((REPOSITORY / ".ci/run").read_text().splitlines())


@every_page
def test_links_paths_and_make_targets_lead_somewhere(page):
    text = PAGES[page].read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
    for path in re.findall(r"`((?:client|deploy|protos|scripts|server|tests)/[\w/.@-]+)`", text):
        assert (REPOSITORY / path).exists()
    for target in re.findall(r"`make ([\w-]+)", text):
        assert f"\n{target}:" in (REPOSITORY / "Makefile").read_text()


@every_page
def test_commands_have_the_flags_that_they_are_shown_with(page):
    shown = re.findall(r"`momentumd ([a-z-]+(?: [^`]+)?)`", PAGES[page].read_text())
    for block in blocks_of(page):
        if block.language in ("sh", "text"):
            shown += re.findall(r"(?m)^(?:srun \S+ )?momentumd ([^#&\n]+)", "\n".join(block.commands))
    for name, *words in (each.split() for each in shown if not each.startswith("-")):
        commands = ["up", "serve"] if name == "up" else [name]
        known = {each.flag for command in commands for each in arguments_of(COMMANDS[command])}
        assert set(re.findall(r"--[a-z][a-z-]*", " ".join(words))) <= known


@every_page
def test_block_that_is_not_run_is_data_or_says_why(page):
    for block in blocks_of(page):
        assert block.language in ("sh", "python", "json", "text")
        if block.language == "json":
            json.loads(block.code)
        elif block.language != "text" and not block.runs:
            assert block.code.splitlines()[0].removeprefix(NOT_RUN).strip()
            assert block.language != "sh" or run("bash", "-n", "-c", block.code).returncode == 0


def test_configuration_examples_mean_what_the_page_says(daemons):
    cluster, tf_config, server_def, complaint = (block.code for block in blocks_of("configuration.md"))
    found = cli_json("check", "--insecure", "--cluster", daemons.file(cluster), "--job=worker", "--task=7")
    assert found["address"] == "node7:2222"
    assert cli_json("check", "--insecure", env={"TF_CONFIG": tf_config})["daemon_jobs"] == ["ps"]
    flags = ["--insecure", "--emulate=gpu=2", "--emulate-memory=16GiB", "--server-def"]
    assert cli_json("check", *flags, daemons.file(server_def))["address"] == "node2:2222"
    misspelt = daemons.file(server_def.replace("task_index", "task_indx"))
    assert_bad_configuration(cli("check", *flags, misspelt), complaint.strip().removeprefix("ps.pbtxt"))
