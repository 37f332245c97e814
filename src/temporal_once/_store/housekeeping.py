"""What the sweeper asks of the database: unsettled records that are due, and purging."""

from collections.abc import Mapping, Sequence

from sqlalchemy import (
    ColumnElement,
    Connection,
    and_,
    case,
    delete,
    exists,
    func,
    select,
    update,
)

from temporal_once._rules.keys import generation_id
from temporal_once._rules.record import Record
from temporal_once._store import definitions, search_index, tables
from temporal_once._store.driver import Bulk, driver_of
from temporal_once._store.expressions import Now, among, execute_many, types_of
from temporal_once._store.records import RECORD_COLUMNS, to_record
from temporal_once._store.reviews import IS_OPEN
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

PURGE_BATCH = 500
SWEEP_PAGE = 200
_DELETE_TERMS = Bulk(
    types_of(terms), lambda _, old: delete(terms).where(*(c == old[c.key] for c in terms.c))
)
_UNDER_REVIEW = exists().where(reviews.c.operation == operations.c.id, IS_OPEN)


def take_due(
    connection: Connection,
    place: tuple[str, str, str],
    pauses: tuple[float, float],
    late_by: float = 0.0,
) -> list[Record]:
    """Of one namespace, task queue and activity, that have been due for `late_by` seconds."""
    columns = operations.c["namespace", "task_queue", "name"]
    here = (column == value for column, value in zip(columns, place, strict=True))
    return _take(connection, and_(*here, operations.c.check_at <= Now() - late_by), *pauses)


def take_neglected(connection: Connection, pauses: tuple[float, float]) -> list[Record]:
    """Due for the longest pause or more, anywhere: no sweeper serves them."""
    neglected = (operations.c.check_at <= Now() - pauses[1]) & operations.c.review.is_(None)
    return _take(connection, neglected, *pauses)


def _take(
    connection: Connection, which: ColumnElement[bool], shortest_pause: float, longest_pause: float
) -> list[Record]:
    """The records that have waited longest for a look, each put off before anyone looks at it.

    Putting them off first means that one which hangs or crashes the sweeper cannot starve the rest.
    The pause is a quarter of the record's idle time, so looks thin out as it ages.
    """
    due = (
        select(operations.c.serial)
        .where(which, operations.c.check_at <= Now())
        .order_by(operations.c.check_at)
        .limit(SWEEP_PAGE)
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
    """Delete a batch of settled records that have outlived their retention. Returns how many.

    Index the queue first: a record that is still in it is kept, or its terms would outlive it.
    """
    query = select(operations.c.serial, operations.c.id, operations.c.generation)
    query = query.where(_purgeable(connection))
    if (unindexed := search_index.first_unindexed(connection)) is not None:
        query = query.where(operations.c.serial < unindexed)
    query = query.limit(PURGE_BATCH)
    rows = connection.execute(query.with_for_update(skip_locked=True, of=operations)).all()
    if not rows:
        return 0
    serials, ids = [row.serial for row in rows], [row.id for row in rows]
    purged = search_index.records_among(connection, serials)
    found_by = connection.execute(search_index.terms_of(driver_of(connection), purged))
    execute_many(connection, _DELETE_TERMS, list(map(tuple, found_by)))
    later = [generation_id(row.id, n) for row in rows for n in range(2, row.generation + 1)]
    connection.execute(delete(later_ids).where(among(connection, later_ids.c.id, later)))
    closed_reviews = select(reviews.c.id).where(reviews.c.operation.in_(ids))
    connection.execute(delete(review_history).where(review_history.c.review.in_(closed_reviews)))
    for table in (reviews, blobs, waiters):
        connection.execute(delete(table).where(table.c.operation.in_(ids)))
    connection.execute(delete(journal).where(journal.c.operation.in_(serials)))
    connection.execute(delete(operations).where(operations.c.serial.in_(serials)))
    return len(rows)


def restart_adoption(connection: Connection) -> None:
    """Count every activity as first guarded now."""
    connection.execute(update(tables.definitions).values(first_guarded_at=Now()))
