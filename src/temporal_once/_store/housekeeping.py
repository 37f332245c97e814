"""What the sweeper asks of the database: unsettled records that are due, and purging."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    bindparam,
    case,
    delete,
    exists,
    func,
    select,
    update,
)

from temporal_once._rules.keys import generation_id
from temporal_once._rules.record import Record
from temporal_once._store import definitions, filing
from temporal_once._store.clock import Now
from temporal_once._store.inbox_tables import outbox
from temporal_once._store.outbox import wake
from temporal_once._store.reviews import IS_OPEN
from temporal_once._store.statements import RECORD_COLUMNS, to_record
from temporal_once._store.tables import (
    blobs,
    journal,
    later_ids,
    operations,
    review_history,
    reviews,
    terms,
    waiters,
)
from temporal_once._store.terms import terms_of

PURGE_BATCH = 500
_UNDER_REVIEW = exists().where(reviews.c.operation == operations.c.id, IS_OPEN)


def take_due(
    connection: Connection,
    which: ColumnElement[bool],
    limit: int,
    shortest_pause: float,
    longest_pause: float,
) -> list[Record]:
    """The records that have waited longest for a look, each put off before anyone looks at it.

    Putting them off first means that one which hangs or crashes the sweeper cannot starve the rest.
    The pause is a quarter of the record's idle time, so looks thin out as it ages.
    """
    due = (
        select(operations.c.serial)
        .where(which, operations.c.check_at <= Now())
        .order_by(operations.c.check_at)
        .limit(limit)
        .with_for_update(skip_locked=True)
    )
    serials = connection.scalars(due).all()
    pause = (Now() - operations.c.updated_at) * 0.25
    bounded = case(
        (pause < shortest_pause, shortest_pause),
        (pause > longest_pause, longest_pause),
        else_=pause,
    )
    postpone = (
        update(operations).where(operations.c.serial.in_(serials)).values(check_at=Now() + bounded)
    )
    return [to_record(row) for row in connection.execute(postpone.returning(*RECORD_COLUMNS))]


def put_back(connection: Connection, records: Sequence[Record]) -> None:
    """Make records due again that were taken and not looked at."""
    listed = operations.c.id.in_([record.id for record in records])
    unsettled = operations.c.check_at.is_not(None)
    connection.execute(update(operations).where(listed, unsettled).values(check_at=Now()))


def look_soon(connection: Connection, operation: str) -> bool:
    """Have an unsettled operation's status query run soon, by its workflow or by the sweeper."""
    unsettled = (operations.c.id == operation) & operations.c.check_at.is_not(None)
    due = update(operations).where(unsettled).values(check_at=Now()).returning(operations.c.serial)
    if connection.scalar(due) is None:
        return False
    wake(connection, [operation])
    return True


def served_by(namespace: str, task_queue: str, name: str) -> ColumnElement[bool]:
    columns = operations.c
    return (
        (columns.task_queue == task_queue)
        & (columns.name == name)
        & (columns.namespace == namespace)
    )


def neglected(seconds: float) -> ColumnElement[bool]:
    """Due for this long, in any namespace and task queue: no sweeper serves the record."""
    return (operations.c.check_at <= Now() - seconds) & operations.c.review.is_(None)


def _outlived(retentions: Mapping[str, float]) -> ColumnElement[bool]:
    """Judged by today's retention, which may be longer than the one it was settled under."""
    if not retentions:
        return operations.c.serial.is_(None)
    return operations.c.updated_at + case(dict(retentions), value=operations.c.name) <= Now()


def _purgeable(connection: Connection) -> ColumnElement[bool]:
    retentions = {
        name: definition.policy.retention
        for name, definition in definitions.load(connection).items()
        if definition.policy.retention is not None
    }
    return (operations.c.purge_at <= Now()) & _outlived(retentions) & ~_UNDER_REVIEW


def count_purgeable(connection: Connection) -> int:
    return connection.execute(select(func.count()).where(_purgeable(connection))).scalar_one()


def purge(connection: Connection) -> int:
    """Delete a batch of settled records that have outlived their retention. Returns how many."""
    filing.file_some(connection)
    query = select(operations.c.serial, operations.c.id, operations.c.generation)
    query = query.where(_purgeable(connection))
    if (unfiled := filing.filed_below(connection)) is not None:
        query = query.where(operations.c.serial < unfiled)  # or its terms would outlive it
    query = query.limit(PURGE_BATCH)
    rows = connection.execute(query.with_for_update(skip_locked=True, of=operations)).all()
    if not rows:
        return 0
    serials, ids = [row.serial for row in rows], [row.id for row in rows]
    dialect = connection.dialect.name
    found_by = connection.execute(terms_of(dialect, filing.records_among(dialect, serials))).all()
    _delete_rows(connection, terms, found_by)
    reopened = [
        (generation_id(r.id, n), r.serial) for r in rows for n in range(2, r.generation + 1)
    ]
    _delete_rows(connection, later_ids, reopened)
    closed_reviews = select(reviews.c.id).where(reviews.c.operation.in_(ids))
    connection.execute(delete(review_history).where(review_history.c.review.in_(closed_reviews)))
    for table in (reviews, blobs, waiters):
        connection.execute(delete(table).where(table.c.operation.in_(ids)))
    connection.execute(delete(journal).where(journal.c.operation.in_(serials)))
    connection.execute(delete(operations).where(operations.c.serial.in_(serials)))
    return len(rows)


def _delete_rows(connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
    names = [f"old_{column.name}" for column in table.c]
    same = (column == bindparam(name) for column, name in zip(table.c, names, strict=True))
    if rows:
        connection.execute(
            delete(table).where(*same), [dict(zip(names, row, strict=True)) for row in rows]
        )


class Backlog(NamedTuple):
    doubts: int
    oldest_doubt_seconds: float
    open_reviews: int
    outbox_messages: int
    outbox_lag_seconds: float


def backlog(connection: Connection) -> Backlog:
    """What is waiting, in the whole database."""
    in_doubt = operations.c.check_at.is_not(None) & (operations.c.state == "in_doubt")
    doubts = select(func.count(), Now() - func.min(operations.c.claimed_at)).where(in_doubt)
    messages = select(func.count(), Now() - func.min(outbox.c.created_at))
    doubt_count, doubt_age = connection.execute(doubts).one()
    message_count, lag = connection.execute(messages).one()
    review_count = connection.execute(select(func.count()).where(IS_OPEN)).scalar_one()
    return Backlog(doubt_count, doubt_age or 0.0, review_count, message_count, lag or 0.0)
