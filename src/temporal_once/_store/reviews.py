"""Opens and closes reviews, each step with its line of history."""

from collections.abc import Mapping
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, insert, update

from temporal_once._rules.record import Change
from temporal_once._rules.reviews import Signature
from temporal_once._store.clock import Now
from temporal_once._store.tables import review_history, reviews

IS_OPEN = reviews.c.closed_at.is_(None)


def open_review(
    connection: Connection,
    about: Mapping[str, str],
    kind: str,
    summary: str,
    evidence: Mapping[str, Any],
) -> int:
    """Open a review, or add evidence to the open one of its kind. Returns its id.

    `about` is an operation, or a source and a subject. The caller holds the lock on that row, which
    is what keeps two writers from opening the same review.
    """
    same = (reviews.c[column] == value for column, value in about.items())
    touch = update(reviews).where(*same, reviews.c.kind == kind, IS_OPEN).values(evidence_at=Now())
    review: int | None = connection.scalar(touch.returning(reviews.c.id))
    event = "evidence"
    if review is None:
        new = insert(reviews).values(
            **about, kind=kind, summary=summary, opened_at=Now(), evidence_at=Now()
        )
        review, event = connection.execute(new.returning(reviews.c.id)).scalar_one(), "opened"
    _record(connection, review, event, {"summary": summary, **evidence})
    return review


def close_reviews(
    connection: Connection,
    which: ColumnElement[bool],
    resolution: str,
    evidence: Mapping[str, Any],
    signature: Signature | None = None,
) -> list[int]:
    """Close the open reviews that match, with a link to what settled them. Returns their ids."""
    signed = {"closed_by": signature.by, "reason": signature.reason} if signature else {}
    close = (
        update(reviews)
        .where(which, IS_OPEN)
        .values(closed_at=Now(), resolution=resolution, **signed)
    )
    closed: list[int] = list(connection.scalars(close.returning(reviews.c.id)))
    for review in closed:
        _record(connection, review, "closed", {"resolution": resolution, **signed, **evidence})
    return closed


def follow(connection: Connection, change: Change) -> None:
    """Apply an operation's change to its reviews. The evidence is that revision of its journal."""
    record = change.record
    evidence = {"revision": record.revision}
    if change.closes:
        kinds = reviews.c.kind.in_([kind.value for kind in change.closes])
        which = (reviews.c.operation == record.id) & kinds
        close_reviews(connection, which, change.event or "", evidence, change.signature)
    for review in change.opens:
        open_review(
            connection, {"operation": record.id}, review.kind.value, review.summary, evidence
        )


def _record(connection: Connection, review: int, event: str, detail: Mapping[str, Any]) -> None:
    text = msgspec.json.encode(detail).decode()
    connection.execute(
        insert(review_history).values(review=review, at=Now(), event=event, detail=text)
    )
