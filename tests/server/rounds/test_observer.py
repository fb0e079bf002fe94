from types import SimpleNamespace

from momentumd_common.errors import NotFound, Unavailable
from momentumd_server.metrics.counters import Counters
from momentumd_server.rounds.observer import RoundObserver


def test_rounds_are_said_to_be_held_up_by_a_silent_task_but_not_by_a_restore(caplog):
    observer = RoundObserver(SimpleNamespace(manifest="group 'm'"), Counters())
    observer.held_up(NotFound("group 'm' has been deleted", "DELETED"))
    observer.held_up(Unavailable("ps 1 is silent", "UNREACHABLE"))
    assert caplog.messages == ["the rounds of group 'm' are held up: ps 1 is silent"]
