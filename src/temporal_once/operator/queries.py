"""The operator's reads."""

from uuid import UUID

from sqlalchemy import ColumnElement, Connection, select

from temporal_once.operator.views import Entry, NoSuchItem, OperationDetail, OperationView, Review
from temporal_once.store.tables import journal, operations, review_history, reviews, terms

_VIEW = [operations.c[field] for field in OperationView.model_fields]


def operation_id(connection: Connection, given: str) -> str:
    """From the record's id, or from the id that a later generation gave the provider."""
    try:
        id = str(UUID(given.strip()))
    except ValueError:
        raise NoSuchItem(
            f"{given!r} is not an operation id. Search by key to find the id."
        ) from None
    for which in (operations.c.id == id, has_term(id) & (operations.c.generation > 1)):
        if found := connection.scalar(select(operations.c.id).where(which).limit(1)):
            return str(found)
    raise NoSuchItem(f"There is no operation {id}.")


def has_term(term: str) -> ColumnElement[bool]:
    return operations.c.serial.in_(select(terms.c.operation).where(terms.c.term == term))


def list_operations(
    connection: Connection, *which: ColumnElement[bool], limit: int
) -> list[OperationView]:
    query = select(*_VIEW).where(*which).order_by(operations.c.serial.desc()).limit(limit)
    return [OperationView.model_validate(row) for row in connection.execute(query)]


def detail(connection: Connection, given: str) -> OperationDetail:
    id = operation_id(connection, given)
    [operation] = list_operations(connection, operations.c.id == id, limit=1)
    entries = (
        select(journal.c.at, journal.c.event, journal.c.detail, journal.c.state, journal.c.revision)
        .join(operations, operations.c.serial == journal.c.operation)
        .where(operations.c.id == id)
        .order_by(journal.c.revision, journal.c.note != 0, journal.c.at)
    )
    return OperationDetail(
        operation=operation,
        timeline=[Entry.model_validate(row) for row in connection.execute(entries)],
        reviews=list_reviews(connection, reviews.c.operation == id, limit=None),
    )


def list_reviews(
    connection: Connection, *which: ColumnElement[bool], limit: int | None
) -> list[Review]:
    joined = reviews.outerjoin(operations, operations.c.id == reviews.c.operation)
    query = select(reviews, operations.c.revision).select_from(joined).where(*which)
    rows = connection.execute(query.order_by(reviews.c.id).limit(limit))
    return [Review.model_validate(row) for row in rows]


def review(connection: Connection, id: int) -> Review:
    found = list_reviews(connection, reviews.c.id == id, limit=1) if 0 < id < 2**63 else []
    if not found:
        raise NoSuchItem(f"There is no review {id}.")
    return found[0]


def history(connection: Connection, review: int) -> list[Entry]:
    query = select(review_history).where(review_history.c.review == review)
    return [
        Entry.model_validate(row) for row in connection.execute(query.order_by(review_history.c.id))
    ]
