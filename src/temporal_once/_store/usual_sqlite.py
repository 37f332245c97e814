"""The usual writes on SQLite."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Double, literal_column
from sqlalchemy.dialects import sqlite
from sqlalchemy.engine.interfaces import DBAPICursor

from temporal_once._rules.record import Change
from temporal_once._store import usual
from temporal_once._store.clock import Now
from temporal_once._store.statements import for_sqlite
from temporal_once._store.tables import operations, unfiled


def _parameters(names: Iterable[str]) -> dict[str, ColumnElement[Any]]:
    return {name: literal_column(f"?{n}", Double()) for n, name in enumerate(names, 1)}


def _claim() -> str:
    values = usual.claim_values(_parameters(usual.CLAIM_COLUMNS), Now())
    return for_sqlite(sqlite.insert(operations).values(values).on_conflict_do_nothing(["id"]))


def _success() -> str:
    new = _parameters(usual.SUCCESS_COLUMNS)
    return for_sqlite(usual.success(new, operations.c.id == new["id"]))


_CLAIM, _SUCCESS = _claim(), _success()
_NOTE = for_sqlite(sqlite.insert(unfiled))


def write(cursor: DBAPICursor, changes: Sequence[Change]) -> list[bool]:
    """First claims and prompt successes in any mix, in the cursor's transaction."""
    written, serials = [], []
    for change in changes:
        if change.record.revision == 1:
            cursor.execute(_CLAIM, usual.claim_row(change))
            if cursor.rowcount:
                serials.append(cursor.lastrowid)
        else:
            cursor.execute(_SUCCESS, usual.success_row(change))
        written.append(cursor.rowcount == 1)
    if serials:
        cursor.execute(_NOTE, (serials[0], ",".join(map(str, serials))))
    return written
