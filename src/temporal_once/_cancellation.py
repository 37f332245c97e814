"""Lets an HTTP request clean up after itself, however often its caller is cancelled."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


async def cancelled_once(request: Awaitable[T]) -> T:
    """A second cancellation, such as a lease's after a timeout's, would keep the socket open.

    The request would then stay under way after its sender has stopped, and could land at any time.
    """
    task = asyncio.ensure_future(request)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel()
        ended = asyncio.gather(task, return_exceptions=True)
        while not ended.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise
