"""Deadlines that do not count the time for which the process was suspended."""

from __future__ import annotations

from collections.abc import Callable

from ._native import running_time

__all__ = ["Timeout", "running_time", "within"]


class Timeout(float):
    """Seconds, and what errors tell the user to raise in order to wait longer."""

    argument: str

    @classmethod
    def set_by(cls, argument: str, seconds: float) -> Timeout:
        timeout = cls(seconds)
        timeout.argument = argument
        return timeout


def within(seconds: float, wait: Callable[[float], bool]) -> bool:
    """Calls `wait` with the time that is left, until it says true or none is."""
    deadline = running_time() + seconds
    while not wait(max(deadline - running_time(), 0)):
        if running_time() >= deadline:
            return False
    return True
