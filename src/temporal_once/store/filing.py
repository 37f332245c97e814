"""Adds new operations to the search index, many at a time and a moment after their claims.

Written with each claim, the terms would take a third of its time. The claim commits a note in
`once_unfiled` instead, so no crash loses one, and a search reads the noted records themselves.
"""

import asyncio
import contextvars
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sqlalchemy import (
    CTE,
    BigInteger,
    ColumnElement,
    Connection,
    Text,
    any_,
    cast,
    column,
    delete,
    func,
    select,
    text,
)
from sqlalchemy.dialects import postgresql

from temporal_once.errors import StoreUnavailable
from temporal_once.store.database import Database
from temporal_once.store.tables import operations, unfiled
from temporal_once.store.terms import insert_terms

logger = logging.getLogger("temporal_once")
PAUSE_SECONDS = 2.0
_WORTH_FILING_NOW = 2_000
_NOTES_AT_A_TIME = 500


def filed_below(connection: Connection) -> int | None:
    """The lowest serial that may have no terms yet."""
    lowest: int | None = connection.scalar(select(func.min(unfiled.c.first)))
    return lowest


def records_among(dialect: str, serials: Iterable[object]) -> CTE:
    """The serials travel as one parameter, since thousands would cost more than the statement."""
    listed = ",".join(map(str, serials))
    among: ColumnElement[bool]
    if dialect == "sqlite":
        values: Any = select(column("value")).select_from(func.json_each(f"[{listed}]"))
        among = operations.c.serial.in_(values)
    else:
        array = cast(cast(f"{{{listed}}}", Text), postgresql.ARRAY(BigInteger))
        among = operations.c.serial == any_(array)
    return select(*operations.c["serial", "name", "key", "context"]).where(among).cte("records")


def file_some(connection: Connection) -> bool:
    """File the oldest notes that nobody else is filing, and say whether there may be more."""
    oldest = select(unfiled.c.first).order_by(unfiled.c.first).limit(_NOTES_AT_A_TIME)
    taken = delete(unfiled).where(unfiled.c.first.in_(oldest.with_for_update(skip_locked=True)))
    notes = connection.scalars(taken.returning(unfiled.c.serials)).all()
    if notes:
        dialect = connection.dialect.name
        if dialect == "postgresql":  # it expects a hundred values in each key, and would compile
            connection.execute(text("SET LOCAL jit = off"))
        connection.execute(insert_terms(dialect, records_among(dialect, notes)))
    return len(notes) >= _NOTES_AT_A_TIME


class Filer:
    """Runs only while this process is making claims. It also files what dead ones left."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting = 0
        self._task: asyncio.Task[None] | None = None

    def claimed(self, count: int) -> None:
        self._waiting += count
        if self._waiting and self._task is None:
            self._hurry = asyncio.Event()
            self._task = asyncio.create_task(self._work(), context=contextvars.Context())
        if self._waiting >= _WORTH_FILING_NOW:
            self._hurry.set()

    async def drain(self) -> None:
        if self._task:
            self._hurry.set()
            await asyncio.wait([self._task])

    async def _work(self) -> None:
        try:
            while self._waiting:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._hurry.wait(), PAUSE_SECONDS)
                self._waiting = 0
                self._hurry.clear()
                while await self._database.write(file_some):
                    pass
        except StoreUnavailable as outage:
            logger.warning("New operations will be indexed for search later: %s", outage.message)
        finally:
            self._task = None
