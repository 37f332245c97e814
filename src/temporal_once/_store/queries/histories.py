"""Reads all that the store knows about one operation or subject."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from temporal_once._store.inbox.subject_queries import (
    SubjectKey,
    before_latest,
    find_subjects,
    latest_findings,
    list_log,
)
from temporal_once._store.queries import related, search
from temporal_once._store.queries.operation_views import JournalEntry, journal_of, list_operations
from temporal_once._store.reviews import shared_reviews
from temporal_once._store.reviews.lifecycle import IS_UNSHARED, find_reviews, list_reviews
from temporal_once._store.row_views import Finding, LogEntry, OperationView, Review, Subject
from temporal_once._store.schema.tables import operations, waiters

_MOST_CANDIDATES = 1_000


class History(NamedTuple):
    journal: list[JournalEntry]
    reviews: list[Review]
    undo: OperationView | None
    original: OperationView | None
    subjects: list[Subject]
    related_reviews: list[Review]
    waiters: Sequence[str]


class SubjectHistory(NamedTuple):
    subject: Subject
    deliveries: list[LogEntry]
    findings: list[Finding]
    reviews: list[Review]
    # This is the delivery number after which the next page begins, or None if there is none. From
    # `latest_of_subjects`, it is the number after which this page begins.
    after: int | None


def subject_history(
    connection: Connection, subject: Subject, after: int, limit: int
) -> SubjectHistory:
    about: dict[str, Any] = {"source": subject.source, "subject": subject.subject}
    entries = list_log(connection, limit + 1, after, **about)
    until = entries.pop().at if len(entries) > limit else None
    since = entries[0].at if after and entries else None
    return SubjectHistory(
        subject,
        entries,
        latest_findings(connection, limit, since, until, **about),
        list_reviews(connection, **about),
        entries[-1].number if until else None,
    )


def latest_of_subjects(
    connection: Connection, keys: Iterable[SubjectKey], limit: int
) -> list[SubjectHistory]:
    found = []
    for subject in find_subjects(connection, keys):
        start = before_latest(connection, SubjectKey(subject.source, subject.subject), limit)
        found.append(subject_history(connection, subject, start or 0, limit)._replace(after=start))
    return found


def history_of(
    connection: Connection,
    of: OperationView,
    undoes: str | None,
    in_result: Collection[str],
    covering: Mapping[str, set[int]],
    shared: dict[int, Review],
) -> History:
    """Gather an operation's journal and reviews, and all that is related to the operation.

    `in_result` has the texts of its result that could name a subject. `covering` is from
    `related.covering_reviews`. `shared` keeps the reviews of many operations from one call to the
    next.
    """
    keys = related.subjects_of(connection, [of], {of.id: in_result})[of.id]
    around = [r for key in keys for r in list_reviews(connection, **key._asdict())]
    ids = related.open_reviews_around(connection, [of], {of.id: keys}, covering)[of.id]
    if unread := [id for id in ids if id not in shared]:
        shared |= find_reviews(connection, unread)
    around += [shared[id] for id in ids if id in shared]
    undo = list_operations(connection, operations.c.id == of.undo) if of.undo else []
    waiting = select(waiters.c.workflow_id).where(waiters.c.operation == of.id)
    own = list_reviews(connection, IS_UNSHARED, operation=of.id)
    own += shared_reviews.as_they_stand_for(connection, of, shared)
    return History(
        journal_of(connection, of.serial),
        sorted(own, key=lambda review: review.id),
        next(iter(undo), None),
        _original_of(connection, of, undoes) if undoes else None,
        find_subjects(connection, sorted(keys)),
        sorted({review.id: review for review in around}.values(), key=lambda review: review.id),
        connection.scalars(waiting).all(),
    )


def _original_of(connection: Connection, undo: OperationView, name: str) -> OperationView | None:
    """Find the operation that `undo` reverses.

    An undo does not point at its original, so this searches by a key value that the two share, and
    takes the operation that points at the undo.
    """
    if not (values := related.own_values(undo) or list(undo.key.values())):
        return None
    alike = search.everything(connection, search.Filter(name=name, search=max(values, key=len)))
    return next((o for o in islice(alike, _MOST_CANDIDATES) if o.undo == undo.id), None)
