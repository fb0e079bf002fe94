"""The status page in a real Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

import momentumd as md
from tests.support import PS_0, PS_1, wait_until
from tests.support.arrays import ones
from tests.support.daemons import metrics_port
from tests.support.status import leave_round_open

MARKUP = '<img src=x onerror="document.title=1">&amp;</td><script>document.title=1</script>'


@contextmanager
def chromium(profile):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "put chromium and chromedriver on PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", f"--user-data-dir={profile}"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),  # It does not start as root otherwise.
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def rows(browser, section):
    """In one step, since the page replaces its tables as it refreshes."""
    script = (
        "return [...document.querySelectorAll(arguments[0])].map(row => [...row.cells].map(cell => cell.innerText))"
    )
    return browser.execute_script(script, f"#{section} tbody tr")


def test_page_follows_a_cluster_shows_names_as_text_and_loads_nothing_from_outside(browser, connect):
    with md.LocalCluster({"ps": 2}, args=["--metrics-port", "0", "--memory-limit", "8MiB"]) as cluster:
        client = connect(cluster.target)
        leave_round_open(client, MARKUP, "early", f"late {MARKUP}", device=PS_0)
        gradient = {"w": ones(2**18)}  # With its slot, a quarter of the limit.
        group = client.parameters("model", gradient, rule=md.Momentum(0.1), device=PS_1)
        origin = f"http://127.0.0.1:{metrics_port(cluster.log())}"
        browser.get(origin)

        assert browser.title == "momentumd: 2 of 2 tasks up"
        ((name, number, arrived, _, missing),) = rows(browser, "rounds")
        assert (name, number, arrived, missing) == (MARKUP, "2", "1 of 2", f"late {MARKUP}")
        assert [row[:2] for row in rows(browser, "tasks")] == [
            *map(list, zip([PS_0, PS_1], cluster.addresses["ps"], strict=True))
        ]
        bars = "return [...document.querySelectorAll('#devices progress')].map(bar => [bar.position, bar.offsetWidth])"
        assert browser.execute_script(bars) == [[0, 128], [0.25, 128]]

        assert [row[:3] for row in rows(browser, "trainers")] == [
            [MARKUP, each, "50%"] for each in ("early", f"late {MARKUP}")
        ]
        assert [row[:3] for row in rows(browser, "updates")] == [[MARKUP, "up to 1", "1"]]
        assert (
            browser.execute_script("return document.querySelector('#updates polyline').getBoundingClientRect().width")
            > 150
        )

        for _ in range(7):
            group.step(gradient)
        (row,) = wait_until(lambda: [row for row in rows(browser, "objects") if (row[0], row[3]) == ("model", "7")])
        assert float(row[4]) > 0
        assert browser.execute_script("return document.querySelector('img, main script, form, input, button')") is None
        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
        assert set(loaded) == {f"{origin}/{path}" for path in ("", "status.css", "status.js")}
        assert browser.get_log("browser") == []

        # Were escaping ever to fail, the policy would still keep a script in the page from running.
        inject = "const s = document.createElement('script'); s.text = 'window.ran = 1'; document.body.append(s)"
        assert browser.execute_script(f"{inject}; return window.ran") is None
        assert "Content Security Policy" in str(browser.get_log("browser"))

        cluster.kill("ps", 1)
        wait_until(lambda: browser.title == "momentumd: 1 of 2 tasks up")
        assert rows(browser, "tasks")[0][:3] == [PS_1, cluster.addresses["ps"][1], "DOWN"]
        cluster.kill("ps", 0)
        wait_until(lambda: "not answering" in browser.find_element("id", "stale").text)


def test_secured_page_hides_names_until_a_token_is_given(browser, daemons, connect):
    token = "a-long-enough-token"
    daemon = daemons.standalone("--metrics-port", 0, "--token-file", daemons.file(token))
    client = connect(daemon.address, token=token)
    leave_round_open(client, "hush-group", "hush-early", "hush-late")
    host = f"127.0.0.1:{metrics_port(daemon.log())}"
    browser.get(f"http://{host}/")
    assert "hush" not in browser.page_source
    assert rows(browser, "rounds")[0][::2] == ["group 1", "1 of 2", "1 trainer"]
    assert browser.execute_script("return document.querySelector('#hidden a').href") == f"http://{host}/names"

    browser.get(f"http://anyone:{token}@{host}/names")
    assert rows(browser, "rounds")[0][::2] == ["hush-group", "1 of 2", "hush-late"]
    client.variable("hush-new", ones(1))
    wait_until(lambda: "hush-new" in browser.page_source)
