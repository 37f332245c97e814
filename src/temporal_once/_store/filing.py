"""Adds new operations to the search index, many at a time and a moment after their claims.

Written with each claim, the terms would take a third of its time. The claim commits a note in
`once_unfiled` instead, so no crash loses one, and a search reads the noted records themselves.
"""

import asyncio
import contextvars
import logging
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from sqlalchemy import (
    CTE,
    BigInteger,
    Connection,
    Select,
    Text,
    cast,
    column,
    delete,
    func,
    select,
    text,
)
from sqlalchemy.dialects import postgresql

from temporal_once._store.database import Database
from temporal_once._store.tables import operations, unfiled
from temporal_once._store.terms import SOURCE_COLUMNS, insert_terms
from temporal_once.errors import StoreUnavailable

logger = logging.getLogger("temporal_once")
PAUSE_SECONDS = 2.0
_NOTES_AT_A_TIME = 2_000
_RECORDS_AT_A_TIME = 8_000  # on SQLite, claims wait for as long as these take
# PostgreSQL expects a hundred values in each key, and its statistics do not know the newest rows.
_PLANNING = text("SET LOCAL jit = off; SET LOCAL enable_seqscan = off")


def filed_below(connection: Connection) -> int | None:
    """The lowest serial that may have no terms yet."""
    lowest: int | None = connection.scalar(select(func.min(unfiled.c.first)))
    return lowest


def _listed(dialect: str, serials: Iterable[object]) -> Select[Any]:
    """As one parameter, since thousands would cost more than their statement."""
    listed = ",".join(map(str, serials))
    if dialect == "sqlite":
        return select(column("value")).select_from(func.json_each(f"[{listed}]"))
    # Not for `= ANY`: in a scan, PostgreSQL would parse the list again for each row.
    return select(func.unnest(cast(cast(f"{{{listed}}}", Text), postgresql.ARRAY(BigInteger))))


def records_among(dialect: str, serials: Iterable[object]) -> CTE:
    among = operations.c.serial.in_(_listed(dialect, serials))
    return select(*SOURCE_COLUMNS).where(among).cte("records")


def file_some(connection: Connection) -> bool:
    """File the oldest notes that nobody else is filing, and say whether there may be more."""
    oldest = select(unfiled).order_by(unfiled.c.first).limit(_NOTES_AT_A_TIME)
    notes = connection.execute(oldest.with_for_update(skip_locked=True)).all()
    if not notes:
        return False
    sizes = list(accumulate(serials.count(",") + 1 for _, serials in notes))
    firsts, serials = zip(*notes[: bisect_left(sizes, _RECORDS_AT_A_TIME) + 1], strict=True)
    dialect = connection.dialect.name
    if dialect == "postgresql":
        connection.execute(_PLANNING)
    connection.execute(insert_terms(dialect, records_among(dialect, serials)))
    connection.execute(delete(unfiled).where(unfiled.c.first.in_(_listed(dialect, firsts))))
    return len(firsts) < len(notes) or len(notes) == _NOTES_AT_A_TIME


class Filer:
    """Runs only while this process is making claims. It also files what dead ones left."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._has_work = False
        self._task: asyncio.Task[None] | None = None

    def file_soon(self) -> None:
        self._has_work = True
        if self._task is None:
            self._hurry = asyncio.Event()
            self._task = asyncio.create_task(self._work(), context=contextvars.Context())

    async def drain(self, patience: float | None = None) -> None:
        """File now. What is left after `patience` seconds waits for the next claim or sweep."""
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
                while await self._database.write(file_some):
                    pass
        except StoreUnavailable as outage:
            logger.warning("New operations will be indexed for search later: %s", outage.message)
        finally:
            self._task = None
