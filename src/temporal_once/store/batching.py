"""Shared commits: calls that are waiting anyway go to the database together."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from temporal_once.errors import StoreUnavailable

Item = TypeVar("Item")
Result = TypeVar("Result")
_WORTH_HALVING = 48


class Batcher(Generic[Item, Result]):
    """Collects items while a flush is under way, and flushes them next. There is no timer.

    Cancelling a caller does not withdraw its item. When a flush fails, `is_outage` says whether
    the database is to blame; if not, the batch is halved until the bad item fails alone.

    Callers that one flush releases come back together, and then Python and the database only ever
    take turns. `overlap` sends such a crowd in two halves, so that each works while the other does.
    """

    def __init__(
        self,
        flush: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        is_outage: Callable[[], Awaitable[bool]],
        *,
        limit: int = 500,
        overlap: bool = False,
    ) -> None:
        self._flush = flush
        self._is_outage = is_outage
        self._limit = limit
        self._overlap = overlap
        self._waiting: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        if self._task is None:
            self._loop = asyncio.get_running_loop()  # a system call, before Python 3.12
            # An empty context, so that the flush does not pass for the caller that started it.
            self._task = self._loop.create_task(self._work(), context=contextvars.Context())
        future: asyncio.Future[Result] = self._loop.create_future()
        self._waiting.append((item, future))
        return future

    async def drain(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def _work(self) -> None:
        waiting = self._waiting
        try:
            if self._overlap and _WORTH_HALVING <= len(waiting) <= self._limit:
                await self._send([waiting.popleft() for _ in range(len(waiting) // 2)])
            while waiting:
                await self._send([waiting.popleft() for _ in range(min(len(waiting), self._limit))])
        finally:
            self._task = None

    async def _send(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._flush([item for item, _ in batch])
        except Exception as error:
            alone = len(batch) == 1
            if alone or (isinstance(error, StoreUnavailable) and await self._is_outage()):
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                await self._send(batch[: len(batch) // 2])
                await self._send(batch[len(batch) // 2 :])
            return
        for (_, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)
