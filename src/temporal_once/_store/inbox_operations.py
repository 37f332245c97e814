"""Passes notifications on to the operations that they name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

import msgspec
from sqlalchemy import Connection, Row, select

from temporal_once._store.housekeeping import look_soon
from temporal_once._store.inbox_bulk import insert_rows
from temporal_once._store.tables import journal, later_ids, operations

_IDS_IN_A_STATEMENT = 1000
_NOTE_COLUMNS = ("operation", "revision", "note", "at", "event", "state", "detail")
_FOUND = [operations.c[n] for n in ("id", "serial", "revision", "state", "check_at")]


def as_operation_id(given: object) -> str | None:
    """A provider also reports on references that are not ours, so those are no error."""
    with suppress(ValueError):
        return str(UUID(str(given)))
    return None


def notify(
    connection: Connection, named: Mapping[str, Sequence[Mapping[str, Any]]], now: float
) -> None:
    """Note each delivery in its operation's journal, and have the unsettled ones looked at."""
    notes, unsettled = [], set()
    for id, row in find(connection, list(named)):
        for detail in named[id]:
            text = msgspec.json.encode(detail).decode()
            notes.append(
                (row.serial, row.revision, detail["delivery"], now, "notified", row.state, text)
            )
        if row.check_at is not None:
            unsettled.add(row.id)
    insert_rows(connection, journal, _NOTE_COLUMNS, notes)
    for id in sorted(unsettled):
        look_soon(connection, id)


def find(connection: Connection, ids: list[str]) -> Iterator[tuple[str, Row[Any]]]:
    """The operations that providers know by these ids."""
    for start in range(0, len(ids), _IDS_IN_A_STATEMENT):
        wanted = set(ids[start : start + _IDS_IN_A_STATEMENT])
        for row in connection.execute(select(*_FOUND).where(operations.c.id.in_(wanted))).all():
            wanted.remove(row.id)
            yield row.id, row
        if not wanted:
            continue
        reopened = select(later_ids.c.id.label("later_id"), *_FOUND).where(
            operations.c.serial == later_ids.c.operation, later_ids.c.id.in_(wanted)
        )
        for row in connection.execute(reopened).all():
            yield row.later_id, row
