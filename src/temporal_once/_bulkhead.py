"""Limits and paces the calls of a user's function, such as a provider's status query.

Each provider has its own bulkhead. One that hangs or fails then holds up no other, and is called
less often while it recovers.
"""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

from temporalio.exceptions import ApplicationError

from temporal_once._threads import in_daemon_thread

# The most threads that one bulkhead runs at once. This is more than a worker's activity slots, so
# only calls that hang can use them all.
MAX_THREADS = 256
_ITEMS_AT_ONCE = 32
_LONGEST_DELAY = 3600.0  # This caps, in seconds, the delay that an error may ask for.
# After a failure, calls are spaced by a pause within these bounds, in seconds. Each failure doubles
# the pause, and each success halves it until it is gone.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1


class TooManyHungQueries(Exception):
    """Too many earlier calls of a sync function have not returned. Give its client a timeout."""


class Bulkhead:
    """Holds one provider's threads and pacing. To be paced, await `wait_turn` before `call`."""

    def __init__(self) -> None:
        self._threads = threading.Semaphore(MAX_THREADS)
        self.item_turns = asyncio.Semaphore(_ITEMS_AT_ONCE)
        """A batch's items take these turns to call a function that answers for one at a time."""
        self._next_call_at = -math.inf
        self._pause = 0.0

    def delay(self) -> float:
        """Return how many seconds remain until the provider may be called again."""
        return max(self._next_call_at - asyncio.get_running_loop().time(), 0)

    async def wait_turn(self, patience: float) -> bool:
        """Wait until the provider may be called, and take that turn.

        Returns False as soon as it is clear that no turn will come within `patience` seconds.
        """
        clock = asyncio.get_running_loop().time
        give_up = clock() + patience
        while delay := self.delay():
            if self._next_call_at > give_up:
                return False
            await asyncio.sleep(delay)
        self._next_call_at = clock() + self._pause
        return True

    async def call(self, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
        """Run a sync or async function, and slow down later turns if it fails.

        If it raises an `ApplicationError` with a `next_retry_delay`, as for a `Retry-After` header,
        no caller gets a turn until that delay has passed.
        """
        try:
            async with asyncio.timeout(timeout):
                result = await self._call(function, args)
        except Exception as error:
            self._pause = min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            asked = error.next_retry_delay if isinstance(error, ApplicationError) else None
            delay = min(asked.total_seconds(), _LONGEST_DELAY) if asked else self._pause
            self._next_call_at = asyncio.get_running_loop().time() + max(delay, self.delay())
            raise
        self._pause = self._pause / 2 if self._pause > _SHORTEST_PAUSE else 0.0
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

        try:
            running = in_daemon_thread(run)
        except RuntimeError:  # The process could not start a thread, so `run` will free no slot.
            self._threads.release()
            raise
        result = await running
        return await result if inspect.isawaitable(result) else result
