"""The bound on a kernel that cannot give up on a rank."""

import queue

import pytest

from fusewright.comm import watchdog


@pytest.fixture
def watched(monkeypatch):
    own, exits = watchdog.Watchdog("the all-reduce", 0.05), queue.Queue()
    monkeypatch.setattr(watchdog.os, "_exit", exits.put)
    yield own, exits
    own.close()


def test_work_that_never_ends_ends_the_process_with_the_cause(watched, capsys):
    own, exits = watched
    own.expect(lambda: False)
    assert exits.get(timeout=60) == 1
    assert "a rank did not reach the all-reduce within collective_timeout" in capsys.readouterr().err


def test_work_that_has_ended_does_not(watched):
    (own, exits), asked = watched, queue.Queue()
    for turn in range(2):
        own.expect(lambda turn=turn: not asked.put(turn))
        assert asked.get(timeout=60) == turn
    assert exits.empty()
