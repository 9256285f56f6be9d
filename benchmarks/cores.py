"""Tells how fast a core is just now. On a shared machine, a neighbour can halve its speed for a minute.

That doubles CPU time too, so two clients can only be compared on cores of the same speed.
"""

import os
import time

SAME_SPEED = 1.4
"""Readings within this factor count as equal. They vary by that much where longer work does not."""
_MOST_CORES = 4


def reading() -> float:
    """The seconds that this core takes for a fixed piece of work, which has nothing to do with any client."""
    return min(_timed() for _ in range(3))


def _timed() -> float:
    started = time.thread_time()
    {str(number): [number] for number in range(500)}
    return time.thread_time() - started


def _read_each() -> list[float]:
    """It ends on the fastest core. The thread is not pinned there, which would make waking others cheaper."""
    allowed, readings = os.sched_getaffinity(0), {}
    for core in sorted(allowed)[:_MOST_CORES]:
        os.sched_setaffinity(0, [core])
        readings[core] = reading()
    os.sched_setaffinity(0, [min(readings, key=readings.get)])
    os.sched_setaffinity(0, allowed)
    return list(readings.values())


def slowest() -> float:
    """For work in other threads, which may run on any core."""
    return max(_read_each())


def wait_for(full_speed: float, seconds: float, *, everywhere: bool = False) -> float:
    """Wait until a core has that speed and move to it, or until all have. Returns the best reading."""
    deadline, best = time.monotonic() + seconds, slowest() if everywhere else reading()
    while best > full_speed * SAME_SPEED:
        best = min(best, slowest() if everywhere else min(_read_each()))
        if time.monotonic() >= deadline:
            break
    return best


def undisturbed(taken: list[dict[str, float]], full_speed: float) -> list[dict[str, float]]:
    """The figures whose `core` reading is that of full speed. What they measured plays no part."""
    return [each for each in taken if each["core"] <= full_speed * SAME_SPEED]


def least_disturbed(taken: list[dict[str, float]]) -> list[dict[str, float]]:
    return undisturbed(taken, min(each["core"] for each in taken))
