"""Deletes settled and open records that have outlived their retention."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    case,
    delete,
    false,
    select,
    tuple_,
    update,
)

from temporal_once._rules.operations.callers import Callers
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.trust import Caller
from temporal_once._rules.text import stand_in_id
from temporal_once._store.db.driver_interface import Bulk, Columns, Driver
from temporal_once._store.db.expressions import (
    Now,
    among,
    as_json,
    execute_many,
    insert_from,
    types_of,
)
from temporal_once._store.operations import definitions
from temporal_once._store.operations.lookups import references_ever
from temporal_once._store.reviews import shared_reviews
from temporal_once._store.reviews.lifecycle import IS_UNDER_REVIEW, delete_reviews
from temporal_once._store.schema import record_rows, search_index
from temporal_once._store.schema.record_rows import IS_NOT_ERASED
from temporal_once._store.schema.tables import (
    blobs,
    book_entries,
    callers,
    journal,
    later_ids,
    operations,
    reviews,
    waiters,
)

BATCH = 500
_STATED_ID, _LACKS_ID = "namespace id", "lacks namespace id"
# This is longer than a purge takes to ask Temporal about the callers of one batch.
_CALLER_CHECK_SECONDS = 60.0


class Expired(NamedTuple):
    purge_at: float
    serial: int
    expired_for: float
    callers: set[Caller]


def _upsert_caller(driver: Driver, new: Columns) -> Any:
    row = insert_from(driver, callers, new)
    latest = {"namespace_id": row.excluded.namespace_id}
    return row.on_conflict_do_update(index_elements=callers.primary_key, set_=latest)


_CALLERS = Bulk(types_of(callers), _upsert_caller)


def add_callers(connection: Connection, added: Sequence[tuple[str, Caller]]) -> list[None]:
    """Note each of these callers of the operation with that id."""
    listed = among(connection, operations.c.id, {id for id, _ in added})
    query = select(operations.c.id, operations.c.serial).where(listed, IS_NOT_ERASED)
    # This lock keeps out a purge and an erasure, but not the sender that stores its outcome.
    locked = query.order_by(operations.c.id).with_for_update(read=True, key_share=True)
    serials = {row.id: row.serial for row in connection.execute(locked)}
    # The namespace's id has a column of its own, because format 2 cannot read it in the JSON.
    rows = {
        (serials[id], as_json(who)): namespace_id
        for id, (*who, namespace_id) in added
        if id in serials
    }
    execute_many(connection, _CALLERS, [(*key, rows[key]) for key in sorted(rows)])
    # The purge is postponed. Otherwise one that is already asking Temporal about the earlier
    # callers would delete the record without knowing of this caller.
    postpone(connection, list(serials.values()), _CALLER_CHECK_SECONDS)
    return [None] * len(added)


def _is_expired(connection: Connection) -> ColumnElement[bool]:
    """Return the condition for records that may be purged.

    The current retention must have passed too, since it may be longer than the retention under
    which the record's `purge_at` was set.
    """
    policies = ((name, known.policy) for name, known in definitions.load(connection).items())
    retentions = {name: p.retention for name, p in policies if p.retention is not None}
    if not retentions:
        return false()
    outlived = operations.c.updated_at + case(retentions, value=operations.c.name) <= Now()
    is_free = operations.c.recheck_at.is_(None) & ~IS_UNDER_REVIEW
    return (operations.c.purge_at <= Now()) & outlived & is_free


def any_expired(connection: Connection) -> bool:
    found = select(operations.c.serial).where(_is_expired(connection))
    return connection.scalar(found.limit(1)) is not None


def expired(connection: Connection, after: Expired | None = None) -> list[Expired]:
    """Return the next batch of expired records, oldest first, each with all its callers."""
    order = operations.c["purge_at", "serial"]
    query = select(*order, *record_rows.RECORD_COLUMNS)
    query = query.where(_is_expired(connection)).order_by(*order).limit(BATCH)
    rows = connection.execute(query.where(tuple_(*order) > after[:2]) if after else query).all()
    later = defaultdict(set)
    theirs = among(connection, callers.c.operation, [row.serial for row in rows])
    for serial, text, namespace_id in connection.execute(select(callers).where(theirs)):
        caller = msgspec.json.decode(text, type=Caller)
        later[serial].add(caller._replace(namespace_id=namespace_id or ""))
    found = []
    for row in rows:
        record = record_rows.to_record(row[2:])
        known = {Origin.of(record).caller(Callers.of(record).namespace_id), *later[row.serial]}
        # The last sender is among those, unless it came before the activity had a retention.
        named = {(each.namespace, each.workflow_id) for each in known}
        if record.workflow_id and (record.namespace, record.workflow_id) not in named:
            known.add(Caller(record.namespace, record.workflow_id))
        found.append(Expired(row.purge_at, row.serial, record.read_at - row.purge_at, known))
    return found


def state_namespace_id(connection: Connection, namespace: str, id: str) -> None:
    """Record a person's word that callers in this namespace, if they name no id, ran under `id`."""
    definitions.replace_notes(connection, _STATED_ID, namespace, [id])
    definitions.replace_notes(connection, _LACKS_ID, namespace, [])


def stated_namespace_ids(connection: Connection) -> dict[str, str]:
    return dict(definitions.notes(connection, _STATED_ID))


def note_lack_of_id(connection: Connection, namespace: str) -> None:
    definitions.replace_notes(connection, _LACKS_ID, namespace, [""])


def namespaces_lacking_id(connection: Connection) -> list[str]:
    """Return the namespaces with expired records that are kept until a person states their id."""
    return [namespace for namespace, _ in definitions.notes(connection, _LACKS_ID)]


def postpone(connection: Connection, serials: Collection[int], seconds: float) -> None:
    sooner = (
        among(connection, operations.c.serial, serials),
        operations.c.purge_at < Now() + seconds,
    )
    connection.execute(update(operations).where(*sooner).values(purge_at=Now() + seconds))


def purge(connection: Connection, serials: Collection[int]) -> int:
    """Delete those of these records that are still expired, and return how many were."""
    query = select(*operations.c["serial", "id", "name", "generation"])
    query = query.where(among(connection, operations.c.serial, serials), _is_expired(connection))
    rows = connection.execute(query.with_for_update(skip_locked=True, of=operations)).all()
    serials, ids = [row.serial for row in rows], [row.id for row in rows]
    search_index.remove_terms(connection, serials)
    later = references_ever(connection, rows)
    shared_reviews.forget(connection, ids)
    ids = list({*ids, *map(stand_in_id, later)})
    delete_reviews(connection, among(connection, reviews.c.operation, ids))
    for column, values in (
        (later_ids.c.id, later),
        *((table.c.operation, ids) for table in (blobs, book_entries, waiters)),
        *((table.c.operation, serials) for table in (journal, callers)),
        (operations.c.serial, serials),
    ):
        connection.execute(delete(column.table).where(among(connection, column, values)))
    return len(rows)
