"""What `--rules` makes of a module."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import momentumd as md
from momentumd_server.devices import kernels
from momentumd_server.devices.traced import ARITHMETIC, COMPARISONS, INPUTS, LOGIC, TRACES
from momentumd_server.tracing.modules import load_rules
from tests.support import own_rules
from tests.support.daemons import assert_bad_configuration, cli, cli_json

ONE_UPDATE = """
import sys
import numpy as np
from momentumd_server.devices import kernels
from momentumd_server.tracing.modules import load_rules

state, grad = np.float32([1]), np.float32([2])
update = kernels.for_rule(kernels.update_dense, load_rules(sys.argv[1:])["rule"].kernel)
update(np.float32([1, 1, 1]), state, 1, 0, grad, grad[:0])
print(state[0], sum(update.stats.cache_hits.values()))
"""


@pytest.fixture
def module(tmp_path):
    """Writes a file whose function `rule` starts at line 3, and returns its path."""
    paths = (tmp_path / f"rules{number}.py" for number in itertools.count())

    def write(*lines, signature="w, g, m, *, lr, beta=0.9"):
        path = next(paths)
        path.write_text("\n    ".join([f"import math, random\nimport numpy as np\ndef rule({signature}):", *lines]))
        return str(path)

    return write


def after_one_update(path, w, g, m):
    rule = md.Custom("rule", 0.5).defined_by(load_rules([path])["rule"])
    state, grad = np.float32([w, m]).ravel(), np.float32(g).ravel()
    update = kernels.for_rule(kernels.update_dense, rule.kernel)
    update(np.float32([1, *rule.numbers(0.5, 1)]), state, grad.size, 0, grad, grad[:0])
    return state


def test_only_a_modules_own_public_functions_are_rules(module):
    assert load_rules([own_rules.__name__]).keys() == {"signum", "corrected", "bounded", "everything"}
    assert load_rules([module("return w, m\nfrom os.path import join")]).keys() == {"rule"}


def test_the_digest_of_a_function_stays_what_state_directories_have():
    digests = {name: each.digest for name, each in load_rules([own_rules.__file__]).items()}
    assert (digests["signum"], digests["everything"]) == (
        "545169003d0027e919ee5356dea2e268",
        "8581ba3cc7b1ee81a7ed260a066ae863",
    )


def test_the_rule_that_the_back_ends_are_tested_with_has_every_operation():
    trace = TRACES[load_rules([own_rules.__file__])["everything"].kernel]
    used = {name for name, *_ in trace.operations}
    assert {*INPUTS, *ARITHMETIC, *COMPARISONS, *LOGIC, "where"} - used == {"sign"}  # `signum` has that.


def test_the_digest_follows_arithmetic_and_defaults_and_not_spelling(module):
    def digest(*lines, **options):
        return load_rules([module(*lines, **options)])["rule"].digest

    plain = "return w - lr * g, beta * m + g"
    respelt = ("a = beta * v", "unused = np.exp(d)", "x -= lr * d", "return x, np.add(a, d)")
    assert digest(plain) == digest(*respelt, signature="x, d, v, *, beta=0.9, lr")
    others = digest(plain.replace("+", "-")), digest(plain, signature="w, g, m, *, lr, beta=0.8")
    assert len({digest(plain), *others}) == 3


def test_an_update_in_place_changes_an_array_under_every_name_but_not_a_number(module):
    path = module("same, kept, rate = m, m.copy(), lr", "m += g", "lr *= 4", "return same + rate, kept + lr")
    assert after_one_update(path, 0, 10, 100).tolist() == [110.5, 102]


def test_constants_do_not_widen_float32(module):
    w, g = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    found = after_one_update(module("return (w * 0.1 + g / 3) * 0.7, m"), w, g, 0 * w)
    assert np.array_equal(found[:1000], (w * 0.1 + g / 3) * 0.7)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("if lr > 0: w = g", "branches on a value"),
        ("w = max(w, g)", "branches on a value"),
        ("w = math.sqrt(lr)", "as a Python number"),
        ("w = np.sin(g)", "uses np.sin"),
        ("w = g // 2", "uses np.floor_divide"),
        ("w = np.linalg.norm(g)", "uses np.norm"),
        ("w = np.add.reduce(g)", "element by element"),
        ("w = g.mean()", "uses .mean"),
        ("w[g > 0] = 0", "indexes a value"),
        ("w = np.asarray(g)", "makes an array"),
        ("w = g * np.ones(3)", "where a real number is needed"),
        ("w = g * 1j", "where a real number is needed"),
        ("w = np.add(w, g, where=g > 0)", "the option 'where'"),
        ("w = g & m", "not a comparison"),
        ("w = (g > 0) + (m > 0)", "adds or subtracts comparisons"),
        ("for _ in range(2000): w = w + g", "more than 1000 operations"),
        ("w = gamma", "raised NameError"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(module, line, words):
    path = module("m = m + g", line, "return w, m")
    with pytest.raises(md.InvalidArgument, match=rf"the rule 'rule' \({path}, line 5\) .*{words}"):
        load_rules([path])


@pytest.mark.parametrize(
    ("signature", "line", "words"),
    [
        ("w, g, m", "return w", r"must return 2 \(the values, m\), but returns 1"),
        ("w, g", "w -= g", "but returns 0"),
        ("w, g", "return w * random.random()", "other arithmetic at each call"),
        ("w", "return w", "the values and the gradient"),
        ("w, g, lr", "return w, lr", r"numbers go after a \*"),
        ("w, g, *slots", "return w", r"takes \*args"),
        ("w, g, *, beta=None", "return w", "beta must be a finite number"),
        ("w, g, a, b, c, d, e, f, h, i, j", "return w, a, b, c, d, e, f, h, i, j", "at most 8 slots"),
    ],
)
def test_a_function_of_the_wrong_form_is_refused(module, signature, line, words):
    with pytest.raises(md.InvalidArgument, match=rf"the rule 'rule' \(.*line 3\) .*{words}"):
        load_rules([module(line, signature=signature)])


def test_a_module_that_gives_no_rules_or_rival_ones_is_refused(module, tmp_path):
    (tmp_path / "empty.py").touch()
    for sources, words in [
        (["no_such_module"], "cannot load no_such_module.*a path that ends in .py"),
        ([str(tmp_path / "absent.py")], "FileNotFoundError"),
        ([module("return (")], "SyntaxError"),
        ([module("return w, m\nraise SystemExit(0)")], "SystemExit.*line 5"),
        ([str(tmp_path / "empty.py")], "defines no public function"),
        ([module("return w, m"), module("return g, m")], "both .* define a rule 'rule'"),
    ]:
        with pytest.raises(md.InvalidArgument, match=words):
            load_rules(sources)


def test_a_bad_rule_stops_the_start_before_there_is_a_state_directory(module, tmp_path):
    done = cli("serve", "--listen=127.0.0.1:0", "--state-dir", tmp_path / "state", "--rules", module("return w or g"))
    assert_bad_configuration(done, "--rules", "'rule'", "line 4", "branches")
    assert not (tmp_path / "state").exists()


def test_check_lists_the_rules_of_every_module_whatever_they_print(module):
    sources = [module("print('tracing')", "return w, m"), own_rules.__file__]
    found = cli_json("check", *(f"--rules={each}" for each in sources))["rules"]
    assert found == {name: each.digest for name, each in load_rules(sources).items()}


def test_the_cache_serves_a_kernel_only_to_the_function_that_it_was_made_from(tmp_path):
    path, environ = tmp_path / "mine.py", os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def result_and_hits(factor):
        path.write_text(f"def rule(w, g): return w - {factor} * g")
        os.utime(path, (0, 0))  # Neither its size nor its time shows the change.
        return subprocess.check_output([sys.executable, "-c", ONE_UPDATE, path], env=environ, text=True).split()

    assert [result_and_hits(each) for each in (2, 3, 2)] == [["-3.0", "0"], ["-5.0", "0"], ["-3.0", "1"]]
