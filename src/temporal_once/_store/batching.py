"""Shared commits: calls that are waiting anyway go to the database together."""

import asyncio
import contextvars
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
        self._items: list[Item] = []
        self._futures: list[asyncio.Future[Result]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        if self._task is None:
            self._loop = asyncio.get_running_loop()  # a system call, before Python 3.12
            # An empty context, so that the flush does not pass for the caller that started it.
            self._task = self._loop.create_task(self._work(), context=contextvars.Context())
        future: asyncio.Future[Result] = self._loop.create_future()
        self._items.append(item)
        self._futures.append(future)
        return future

    async def drain(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def _work(self) -> None:
        try:
            if self._overlap and _WORTH_HALVING <= len(self._items) <= self._limit:
                await self._send(*self._take(len(self._items) // 2))
            while self._items:
                await self._send(*self._take(self._limit))
        finally:
            self._task = None

    def _take(self, count: int) -> tuple[list[Item], list[asyncio.Future[Result]]]:
        taken = self._items[:count], self._futures[:count]
        del self._items[:count], self._futures[:count]
        return taken

    async def _send(self, items: list[Item], futures: list[asyncio.Future[Result]]) -> None:
        try:
            results = await self._flush(items)
        except Exception as error:
            half = len(items) // 2
            if not half or (isinstance(error, StoreUnavailable) and await self._is_outage()):
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
            else:
                await self._send(items[:half], futures[:half])
                await self._send(items[half:], futures[half:])
            return
        for future, result in zip(futures, results, strict=True):
            if not future.done():
                future.set_result(result)
