"""The thread pool after Ctrl-C."""

import ctypes
import sys
import threading
import time

import pytest

from opgraph.backends.cpu.native import pool

THREADS = 3
Loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def workers_that_meet(team):
    """Runs a task whose chunks wait for each other, and returns the numbers of the workers that took them."""
    meeting, workers = threading.Barrier(THREADS), []

    @Loop
    def attend(arguments, start, stop, worker):
        workers.append(worker)
        try:
            meeting.wait(timeout=2)
        except threading.BrokenBarrierError:
            return 1
        return 0

    task = (ctypes.c_int64 * 4)(ctypes.cast(attend, ctypes.c_void_p).value, THREADS, THREADS, 4)
    team.run(ctypes.addressof(task), 1)
    return sorted(workers)


def wait_until_asleep(team):
    deadline = time.monotonic() + 60
    while len(team._asleep) < THREADS - 1:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_interrupted(team, at_line):
    """Runs no tasks, with a KeyboardInterrupt before the nth line of the pool's, if that many are run."""
    lines = iter(range(at_line))

    def trace(frame, event, argument):
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == pool.__file__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        team.run(0, 0)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("moment", ["starting", "waking"])
def test_all_workers_still_help_wherever_an_interrupt_strikes(moment):
    team, line = pool._Pool(THREADS), 0
    while True:
        if moment == "starting":
            team = pool._Pool(THREADS)
        else:
            team.run(0, 0)
            wait_until_asleep(team)
        if not is_interrupted(team, line):
            break
        for _ in range(3):  # a worker that is just falling asleep misses one call
            if (workers := workers_that_meet(team)) == list(range(THREADS)):
                break
        assert workers == list(range(THREADS)), f"after an interrupt at line {line}"
        line += 1
    assert line > 5
