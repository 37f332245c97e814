"""Adds new operations to the search index, many at a time and a moment after their claims."""

import asyncio
import contextvars
import logging
from contextlib import suppress

from temporal_once._store.database import Database
from temporal_once._store.search_index import index_some

logger = logging.getLogger("temporal_once")
PAUSE_SECONDS = 2.0


class Indexer:
    """Runs only after this process has made claims. It also indexes what dead processes left."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._has_work = False
        self._task: asyncio.Task[None] | None = None

    def soon(self) -> None:
        self._has_work = True
        if self._task is None:
            self._hurry = asyncio.Event()
            self._task = asyncio.create_task(self._work(), context=contextvars.Context())

    async def drain(self, patience: float | None = None) -> None:
        """Index now. What is left after `patience` seconds waits for the next claim or sweep."""
        if task := self._task:
            self._hurry.set()
            await asyncio.wait([task], timeout=patience)
            task.cancel()
            await asyncio.wait([task])

    async def _work(self) -> None:
        try:
            while self._has_work:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._hurry.wait(), PAUSE_SECONDS)
                self._has_work = False
                while await self._database.write(index_some):
                    pass
        except Exception as error:
            logger.warning("New operations will be indexed for search later: %s", error)
        finally:
            self._task = None
