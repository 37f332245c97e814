"""The operator's reads of single operations, and of reviews."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, Connection, Row, exists, func, literal_column, select

from temporal_once._store.clock import Now
from temporal_once._store.inbox_ledger import decode_head
from temporal_once._store.inbox_operations import find
from temporal_once._store.inbox_tables import subjects
from temporal_once._store.reviews import IS_OPEN
from temporal_once._store.tables import operations, review_history, reviews
from temporal_once._store.usual import whole_journal
from temporal_once.operator.views import Entry, NoSuchItem, OperationView, Review

# The conditions of two partial indexes. SQLite uses one only if a query spells its condition out.
IS_UNSETTLED = operations.c.check_at.is_not(None)
IS_UNUSUAL = operations.c.state.not_in([literal_column("'running'"), literal_column("'succeeded'")])
LARGEST_ID = 2**63 - 1
UNATTENDED_AFTER_SECONDS = 600
IS_UNATTENDED = IS_UNSETTLED & (operations.c.check_at < Now() - UNATTENDED_AFTER_SECONDS)

_VIEW = [
    *(operations.c[field] for field in OperationView.model_fields if field in operations.c),
    exists().where(reviews.c.operation == operations.c.id, IS_OPEN).label("under_review"),
    IS_UNATTENDED.label("unattended"),
]


def is_storable(text: str) -> bool:
    """Whether both databases could hold this text, and so be asked about it."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def as_uuid(given: str) -> str | None:
    try:
        return str(UUID(given.strip()))
    except ValueError:
        return None


def serial_range(connection: Connection) -> tuple[int, int]:
    first, last = (connection.scalar(select(f(operations.c.serial))) for f in (func.min, func.max))
    return first or 0, (last or 0) + 1


def list_operations(connection: Connection, *which: ColumnElement[bool]) -> list[OperationView]:
    query = select(*_VIEW).where(*which).order_by(operations.c.serial.desc())
    return [OperationView.model_validate(row) for row in connection.execute(query)]


def serial_of(connection: Connection, id: str) -> int | None:
    """From the record's id, or from the id that a later generation gave the provider."""
    return next((row.serial for _, row in find(connection, [id])), None)


def operation(connection: Connection, given: str) -> OperationView:
    id = as_uuid(given)
    if id is None:
        raise NoSuchItem(f"{given!r} is not an operation id. Search by key to find the id.")
    if found := list_operations(connection, operations.c.serial == serial_of(connection, id)):
        return found[0]
    raise NoSuchItem(f"There is no operation {id}.")


def journal_of(connection: Connection, serial: int) -> Sequence[Row[Any]]:
    journal = whole_journal(serial).subquery()
    ordered = select(journal).order_by(journal.c.revision, journal.c.note != 0, journal.c.at)
    return connection.execute(ordered).all()


def list_reviews(
    connection: Connection, *which: ColumnElement[bool], limit: int | None = None
) -> list[Review]:
    about = (subjects.c.source == reviews.c.source) & (subjects.c.subject == reviews.c.subject)
    query = (
        select(reviews, operations.c.name, operations.c.key, operations.c.revision, subjects.c.head)
        .outerjoin_from(reviews, operations, operations.c.id == reviews.c.operation)
        .outerjoin_from(reviews, subjects, about)
    )
    return [
        Review.model_validate(
            row._asdict() | ({"revision": decode_head(row.head).revision} if row.head else {})
        )
        for row in connection.execute(query.where(*which).order_by(reviews.c.id).limit(limit))
    ]


def review(connection: Connection, id: int) -> Review:
    found = list_reviews(connection, reviews.c.id == id) if 0 < id <= LARGEST_ID else []
    if not found:
        raise NoSuchItem(f"There is no review {id}.")
    return found[0]


def history(connection: Connection, review: int) -> list[Entry]:
    query = select(review_history).where(review_history.c.review == review)
    return [
        Entry.model_validate(row) for row in connection.execute(query.order_by(review_history.c.id))
    ]
