"""Reads subjects, deliveries, findings and their reviews, a page at a time."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Table, func, select, tuple_

from temporal_once._rules.notifications import Decision, Reason
from temporal_once._rules.reviews import ReviewKind
from temporal_once._rules.subjects import FindingOutcome
from temporal_once._store.inbox_ledger import decode_head
from temporal_once._store.inbox_tables import deliveries, findings, sources, subjects
from temporal_once._store.reviews import IS_OPEN
from temporal_once._store.tables import review_history, reviews


@dataclass(frozen=True)
class Subject:
    source: str
    subject: str
    version: int | None
    state: str | None
    awaiting_verification: bool
    open_reviews: int
    revision: int
    sequence: int
    news: int = field(repr=False)  # the sequence at which the source last reported another state
    namespace: str | None
    workflow_id: str | None
    serialized: bytes = field(repr=False)


@dataclass(frozen=True)
class LogEntry:
    number: int
    at: datetime
    source: str
    id: str
    subject: str
    version: int | None
    state: str
    decision: Decision
    reason: Reason
    serialized: bytes = field(repr=False)


@dataclass(frozen=True)
class Finding:
    """A status query's answer, which has `began_at`, or a person's, which has `decided_by`."""

    number: int
    at: datetime
    source: str
    subject: str
    version: int | None
    state: str | None
    outcome: FindingOutcome
    began_at: datetime | None
    decided_by: str | None
    reason: str | None
    serialized: bytes = field(repr=False)


@dataclass(frozen=True)
class ReviewStep:
    """`detail` links to the evidence: `deliveries` in the log, or the `finding` that closed it."""

    at: datetime
    event: str
    detail: Mapping[str, Any]


@dataclass(frozen=True)
class SubjectReview:
    id: int
    kind: ReviewKind
    source: str
    subject: str
    summary: str
    opened_at: datetime
    closed_at: datetime | None
    resolution: str | None
    closed_by: str | None
    reason: str | None
    revision: int  # the subject's, when this was read
    history: tuple[ReviewStep, ...]


def list_subjects(
    connection: Connection,
    limit: int,
    after: tuple[str, str] | None = None,
    **equal: str | bool | None,
) -> list[Subject]:
    key = subjects.c.source, subjects.c.subject
    query = select(subjects).where(*_matching(subjects, equal)).order_by(*key).limit(limit)
    if equal.get("subject") and not equal.get("source"):
        query = query.where(subjects.c.source.in_(select(sources.c.name)))  # so the key serves
    found = []
    for row in connection.execute(query.where(tuple_(*key) > after) if after else query):
        head = decode_head(row.head)
        found.append(
            Subject(
                source=row.source,
                subject=row.subject,
                version=head.version,
                state=head.state,
                awaiting_verification=head.awaiting_verification,
                open_reviews=len(head.reviews),
                revision=head.revision,
                sequence=head.sequence,
                news=head.news,
                namespace=row.namespace,
                workflow_id=row.workflow_id,
                serialized=row.data or b"",
            )
        )
    return found


def find_subject(connection: Connection, source: str, subject: str) -> Subject | None:
    return next(iter(list_subjects(connection, 1, source=source, subject=subject)), None)


def list_log(connection: Connection, limit: int, after: int, **equal: str | None) -> list[LogEntry]:
    rows = _page(connection, deliveries, limit, after, equal)
    for row in rows:
        row["decision"], row["reason"] = Decision(row["decision"]), Reason(row["reason"])
    return [LogEntry(**row) for row in rows]


def list_findings(connection: Connection, limit: int, after: int, **equal: str) -> list[Finding]:
    rows = _page(connection, findings, limit, after, equal)
    for row in rows:
        row["outcome"], row["began_at"] = FindingOutcome(row["outcome"]), _time(row["began_at"])
    return [Finding(**row) for row in rows]


def count_decisions(connection: Connection) -> dict[Decision, int]:
    query = select(deliveries.c.decision, func.count()).group_by(deliveries.c.decision)
    counts = dict(connection.execute(query).all())
    return {decision: counts.get(decision, 0) for decision in Decision}


def list_reviews(
    connection: Connection, limit: int, after: int, include_closed: bool, **equal: str | int | None
) -> list[SubjectReview]:
    about = (subjects.c.source == reviews.c.source) & (subjects.c.subject == reviews.c.subject)
    query = (
        select(reviews, subjects.c.head)
        .join(subjects, about)
        .where(reviews.c.id > after, *_matching(reviews, equal))
        .order_by(reviews.c.id)
        .limit(limit)
    )
    # The revision is read before the history, so it never covers evidence that is not shown.
    rows = connection.execute(query if include_closed else query.where(IS_OPEN)).all()
    steps = select(review_history).where(review_history.c.review.in_([row.id for row in rows]))
    history = defaultdict(list)
    for step in connection.execute(steps.order_by(review_history.c.id)):
        at = datetime.fromtimestamp(step.at, UTC)
        history[step.review].append(ReviewStep(at, step.event, msgspec.json.decode(step.detail)))
    return [
        SubjectReview(
            id=row.id,
            kind=ReviewKind(row.kind),
            source=row.source,
            subject=row.subject,
            summary=row.summary,
            opened_at=datetime.fromtimestamp(row.opened_at, UTC),
            closed_at=_time(row.closed_at),
            resolution=row.resolution,
            closed_by=row.closed_by,
            reason=row.reason,
            revision=decode_head(row.head).revision,
            history=tuple(history[row.id]),
        )
        for row in rows
    ]


def _page(
    connection: Connection, table: Table, limit: int, after: int, equal: Mapping[str, Any]
) -> list[dict[str, Any]]:
    query = select(table).where(table.c.number > after, *_matching(table, equal))
    rows = [
        row._asdict() for row in connection.execute(query.order_by(table.c.number).limit(limit))
    ]
    for row in rows:
        row["at"], row["serialized"] = _time(row["at"]), row.pop("data")
        row["version"] = None if row["version"] is None else int(row["version"])
    return rows


def _matching(table: Table, equal: Mapping[str, Any]) -> list[ColumnElement[bool]]:
    return [table.c[name] == value for name, value in equal.items() if value is not None]


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
