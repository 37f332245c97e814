"""Writes a batch of changes on one connection: records, journal rows and what follows."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Insert, Table, insert, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine.interfaces import DBAPICursor

from temporal_once._rules.keys import generation_id
from temporal_once._rules.record import Change, Record, Serialized
from temporal_once._store import outbox, reviews, statements, usual, usual_postgres, usual_sqlite
from temporal_once._store.statements import Row, as_json, flatten, to_record
from temporal_once._store.tables import blobs, later_ids, operations


def is_plain(change: Change) -> bool:
    """Whether the change is a record and its journal row, and nothing more."""
    if change.opens or change.closes or change.wakes or change.evidence:
        return False
    for payload in change.payloads:  # noqa: SIM110 (on the path of every call)
        if payload.blob:
            return False
    return True


def is_usual(change: Change) -> bool:
    return is_plain(change) and (usual.is_first_claim(change) or usual.is_prompt_success(change))


def one_for_each_record(changes: Sequence[Change]) -> list[Change]:
    """The rest must read again. Sorted, so that concurrent batches take locks in one order."""
    if len(changes) == 1:
        return [changes[0]]
    first = {change.record.id: change for change in reversed(changes)}
    return [first[id] for id in sorted(first)]


def outcomes(changes: Sequence[Change], tried: Iterable[Change], written: set[str]) -> list[bool]:
    winners = {id(change) for change in tried if change.record.id in written}
    return [id(change) in winners for change in changes]


def read_records(connection: Connection, ids: Sequence[str]) -> list[Record | None]:
    rows: Iterable[Any]
    if connection.dialect.name == "sqlite":
        cursor = _cursor(connection)
        cursor.execute(statements.SQLITE_READ, (_listed(ids),))
        rows = cursor.fetchall()
    else:
        rows = connection.execute(statements.POSTGRES_READ, {"ids": list(ids)})
    return in_order(ids, rows)


def in_order(ids: Sequence[str], rows: Iterable[Any]) -> list[Record | None]:
    found = {row[0]: to_record(row) for row in rows}
    return [found.get(id) for id in ids]


def write_changes(connection: Connection, changes: Sequence[Change]) -> list[bool]:
    """Write each change whose record is at the revision before it, and say which were."""
    if len(changes) == 1 and is_usual(changes[0]):
        if connection.dialect.name == "sqlite":
            return usual_sqlite.write(_cursor(connection), changes)
        return [usual_postgres.write_one(connection, changes[0])]
    tried = one_for_each_record(changes)
    write = _write_to_sqlite if connection.dialect.name == "sqlite" else _write_to_postgres
    written = write(connection, tried)
    _follow_up(connection, [c for c in tried if c.record.id in written and not is_plain(c)])
    return outcomes(changes, tried, written)


def _write_to_postgres(connection: Connection, changes: list[Change]) -> set[str]:
    written: set[str] = set()
    for statement, batch in (
        (statements.POSTGRES_INSERT, [c for c in changes if c.record.revision == 1]),
        (statements.POSTGRES_UPDATE, [c for c in changes if c.record.revision > 1]),
    ):
        if batch:
            written.update(connection.scalars(statement, {"batch": as_json(batch).decode()}))
    return written


def _write_to_sqlite(connection: Connection, changes: list[Change]) -> set[str]:
    # The transaction holds the write lock, so what is read here stays true until it commits.
    cursor = _cursor(connection)
    cursor.execute(statements.SQLITE_REVISIONS, (_listed(c.record.id for c in changes),))
    stored = {id: (serial, revision) for id, serial, revision in cursor.fetchall()}
    inserts: list[Row] = []
    updates: list[Row] = []
    for change in changes:
        serial, revision = stored.get(change.record.id, (None, 0))
        if revision == change.record.revision - 1:
            row = flatten(change)
            row.serial = serial
            (updates if revision else inserts).append(row)
    if inserts:
        cursor.execute(statements.SQLITE_LAST_SERIAL)
        [(last,)] = cursor.fetchall()
        for serial, row in enumerate(inserts, last + 1):
            row.serial = serial
    for (sql, parameters), rows in (
        (statements.SQLITE_INSERT, inserts),
        (statements.SQLITE_UPDATE, updates),
        (statements.SQLITE_JOURNAL, inserts + updates),
    ):
        if rows:
            cursor.executemany(sql, list(map(parameters, rows)))
    if inserts:
        cursor.execute(statements.SQLITE_TERMS_AFTER, (last,))
    return {row.id for row in inserts + updates}


def _cursor(connection: Connection) -> DBAPICursor:
    """The driver's own, in the connection's transaction: SQLAlchemy costs more than SQLite does."""
    if not connection.in_transaction():
        connection.begin()
    return connection.connection.cursor()


def _listed(ids: Iterable[str]) -> str:
    return msgspec.json.encode(list(ids)).decode()


def insert_if_absent(connection: Connection, table: Table) -> Insert:
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    statement: Insert = dialect.insert(table).on_conflict_do_nothing()
    return statement


def _follow_up(connection: Connection, changes: list[Change]) -> None:
    for change in changes:
        record = change.record
        large: list[Serialized] = [p for p in (*change.payloads, change.evidence) if p and p.blob]
        for payload in large:
            row = {"operation": record.id, "reference": payload.inline, "data": payload.blob}
            connection.execute(insert_if_absent(connection, blobs), row)
        if change.event == "reopened":
            serial = select(operations.c.serial).where(operations.c.id == record.id)
            id = generation_id(record.id, record.generation)
            connection.execute(insert(later_ids).values(id=id, operation=serial.scalar_subquery()))
        reviews.follow(connection, change)
    outbox.wake(connection, [change.record.id for change in changes if change.wakes])
