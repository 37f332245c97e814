"""One transaction's work on one source: lock it, read from it, and write back what changed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
from sqlalchemy import Connection, insert, select, update

from temporal_once._rules.notifications import Mark
from temporal_once._rules.reviews import ReviewKind, ReviewRequest, Signature
from temporal_once._rules.subjects import Report, Settlement, SourceRules, SubjectRecord
from temporal_once._store import outbox, reviews
from temporal_once._store.clock import Now
from temporal_once._store.inbox_bulk import among, insert_rows
from temporal_once._store.inbox_tables import (
    digest_key,
    findings,
    marks,
    sources,
    subjects,
    watchers,
)
from temporal_once._store.tables import reviews as review_table
from temporal_once._store.writing import insert_if_absent

decode_head = msgspec.json.Decoder(SubjectRecord).decode
_SUBJECT_COLUMNS = [column.name for column in subjects.c]
_UPDATE_SUBJECT = (
    "ON CONFLICT (source, subject) DO UPDATE SET "
    "head = excluded.head, awaiting = excluded.awaiting, ask_at = excluded.ask_at, "
    + ", ".join(
        f"{name} = coalesce(excluded.{name}, {subjects.name}.{name})"
        for name in ("namespace", "workflow_id", "data")
    )
)


def declare(connection: Connection, declared: Mapping[str, SourceRules]) -> None:
    rows = [(name, msgspec.json.encode(declared[name]).decode()) for name in sorted(declared)]
    replace = "ON CONFLICT (name) DO UPDATE SET rules = excluded.rules"
    insert_rows(connection, sources, ("name", "rules"), rows, replace)


def first_digest_key(connection: Connection, proposal: bytes) -> bytes:
    connection.execute(insert_if_absent(connection, digest_key), {"id": 1, "sealed": proposal})
    serialized: bytes = connection.execute(select(digest_key.c.sealed)).scalar_one()
    return serialized


def reseal_digest_key(connection: Connection, serialized: bytes) -> None:
    connection.execute(update(digest_key).values(sealed=serialized))


def due_subjects(connection: Connection, source: str, limit: int) -> list[str]:
    due = select(subjects.c.subject).where(subjects.c.source == source, subjects.c.ask_at <= Now())
    return list(connection.scalars(due.order_by(subjects.c.ask_at).limit(limit)))


class Ledger:
    """Holds the source's lock until the transaction ends. Take several in order of name.

    One lock for a source, not one for each subject, because an id can conflict across subjects.
    """

    def __init__(self, connection: Connection, source: str) -> None:
        self.connection = connection
        self.source = source
        lock = select(sources.c.rules).where(sources.c.name == source).with_for_update()
        rules = connection.scalar(lock)
        if rules is None:
            new = {"name": source, "rules": "{}"}
            connection.execute(insert_if_absent(connection, sources), new)
            rules = connection.execute(lock).scalar_one()
        self.rules = msgspec.json.decode(rules, type=SourceRules)
        self.now = connection.execute(select(Now())).scalar_one()
        self.heads: dict[str, SubjectRecord] = {}
        self.marks: dict[str, Mark] = {}
        self.data: dict[str, bytes] = {}  # for subjects whose data changes
        self.workflows: dict[str, tuple[str, str]] = {}  # the namespace and id that each maps to
        self._stored_heads: dict[str, tuple[str | None, int]] = {}
        self._stored_marks: set[str] = set()
        self._requested: defaultdict[tuple[str, ReviewKind], list[ReviewRequest]] = defaultdict(
            list
        )

    def load_marks(self, names: Collection[str]) -> None:
        query = select(marks.c.name, marks.c.digest, marks.c.delivery, marks.c.subject).where(
            marks.c.source == self.source, among(self.connection, marks.c.name, names)
        )
        self.marks = {name: Mark(*rest) for name, *rest in self.connection.execute(query).all()}
        self._stored_marks = set(self.marks)

    def load_heads(self, names: Collection[str]) -> None:
        columns = subjects.c
        query = select(columns.subject, columns.head, columns.namespace, columns.workflow_id).where(
            columns.source == self.source, among(self.connection, columns.subject, names)
        )
        stored = {}
        for subject, text, namespace, workflow_id in self.connection.execute(query).all():
            stored[subject] = text
            if workflow_id is not None:
                self.workflows[subject] = namespace, workflow_id
        for subject in names:
            text = stored.get(subject)
            head = self.heads[subject] = decode_head(text) if text else SubjectRecord(subject)
            self._stored_heads[subject] = text, head.sequence

    def head(self, subject: str) -> SubjectRecord:
        self.load_heads([subject])
        return self.heads[subject]

    def request_reviews(self, reviews: Iterable[ReviewRequest | None]) -> None:
        for review in filter(None, reviews):
            self._requested[review.subject, review.kind].append(review)

    def record_finding(
        self,
        subject: str,
        settlement: Settlement,
        report: Report | None,
        data: bytes,
        *,
        began: float | None = None,
        signature: Signature | None = None,
    ) -> None:
        """Keep what a query or a person found, and close its reviews with a link to it."""
        row: dict[str, Any] = {"outcome": settlement.outcome.value, "began_at": began, "data": data}
        if report:
            row |= {"version": version_text(report.version), "state": report.state}
        if signature:
            row |= {"decided_by": signature.by, "reason": signature.reason}
        new = insert(findings).values(at=self.now, source=self.source, subject=subject, **row)
        number = self.connection.execute(new.returning(findings.c.number)).scalar_one()
        if settlement.closes:
            which = (
                (review_table.c.source == self.source)
                & (review_table.c.subject == subject)
                & review_table.c.kind.in_([kind.value for kind in settlement.closes])
            )
            resolution = "decided" if signature else "status_query"
            reviews.close_reviews(
                self.connection, which, resolution, {"finding": number}, signature
            )
        self.request_reviews([settlement.review])

    def save(self) -> None:
        """Write the changed subjects, new marks and reviews, and word for the workflows."""
        rows, announced = [], []
        for subject, head in self.heads.items():
            stored, sequence = self._stored_heads[subject]
            text = msgspec.json.encode(head).decode()
            if text != stored:
                workflow = self.workflows.get(subject, (None, None))
                row = self.source, subject, text, head.awaiting_verification, head.ask_at
                rows.append((*row, *workflow, self.data.get(subject)))
            if head.sequence != sequence:
                announced.append(subject)
        insert_rows(self.connection, subjects, _SUBJECT_COLUMNS, rows, _UPDATE_SUBJECT)
        new_marks = [
            (self.source, name, *self.marks[name])
            for name in sorted(self.marks.keys() - self._stored_marks)
        ]
        insert_rows(self.connection, marks, ("source", "name", *Mark._fields), new_marks)
        for (subject, kind), requests in self._requested.items():
            about = {"source": self.source, "subject": subject}
            evidence = {"deliveries": sorted({n for each in requests for n in each.deliveries})}
            reviews.open_review(self.connection, about, kind.value, requests[0].summary, evidence)
        if announced:
            outbox.announce(self.connection, self.source, self._audience(announced), self.now)

    def _audience(self, changed: list[str]) -> set[tuple[str, str, str]]:
        watching = select(watchers.c.subject, watchers.c.namespace, watchers.c.workflow_id).where(
            watchers.c.source == self.source, among(self.connection, watchers.c.subject, changed)
        )
        mapped = {(name, *self.workflows[name]) for name in changed if name in self.workflows}
        return mapped | {(a, b, c) for a, b, c in self.connection.execute(watching)}


def version_text(version: int | None) -> str | None:
    return None if version is None else str(version)
