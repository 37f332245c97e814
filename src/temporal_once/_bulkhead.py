"""Calls one provider's status query so that its trouble reaches no other, and it can recover."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

from temporalio.exceptions import ApplicationError

from temporal_once._threads import in_daemon_thread

MAX_THREADS = 256  # above a worker's activity slots, so only hung calls can reach it
_LONGEST_DELAY = 3600.0
# Seconds between calls. Each failure doubles the gap, and each answer halves it.
_SHORTEST_GAP, _LONGEST_GAP = 0.005, 0.1


class TooManyHungQueries(Exception):
    """Earlier calls of a sync query have not returned. Give its client a timeout."""


class Bulkhead:
    def __init__(self) -> None:
        self._threads = threading.Semaphore(MAX_THREADS)
        self._next_call_at = -math.inf
        self._gap = 0.0

    def delay(self) -> float:
        """Seconds until the provider may be asked."""
        return max(self._next_call_at - asyncio.get_running_loop().time(), 0)

    async def wait_turn(self, patience: float) -> bool:
        """False, without waiting in vain, if no turn comes within `patience` seconds."""
        clock = asyncio.get_running_loop().time
        give_up = clock() + patience
        while delay := self.delay():
            if self._next_call_at > give_up:
                return False
            await asyncio.sleep(delay)
        self._next_call_at = clock() + self._gap
        return True

    async def call(self, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
        """Run a sync or async function. An error's `next_retry_delay` holds off all later turns."""
        try:
            async with asyncio.timeout(timeout):
                result = await self._call(function, args)
        except Exception as error:
            self._gap = min(max(2 * self._gap, _SHORTEST_GAP), _LONGEST_GAP)
            asked = error.next_retry_delay if isinstance(error, ApplicationError) else None
            delay = min(asked.total_seconds(), _LONGEST_DELAY) if asked else self._gap
            self._next_call_at = asyncio.get_running_loop().time() + max(delay, self.delay())
            raise
        self._gap = self._gap / 2 if self._gap > _SHORTEST_GAP else 0.0
        return result

    async def _call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        if not self._threads.acquire(blocking=False):
            raise TooManyHungQueries

        def run() -> Any:
            try:
                return function(*args)
            finally:
                self._threads.release()

        result = await in_daemon_thread(run)
        return await result if inspect.isawaitable(result) else result
