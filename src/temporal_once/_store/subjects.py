"""Reads sources, subjects, deliveries and findings, a page at a time."""

from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Select, Table, func, select, tuple_

from temporal_once._rules.notifications import Decision
from temporal_once._rules.subjects import SourceRules, SubjectRecord
from temporal_once._store.expressions import Now, matching
from temporal_once._store.tables import deliveries, findings, sources, subjects
from temporal_once._store.views import Finding, LogEntry, Subject

decode_record = msgspec.json.Decoder(SubjectRecord).decode


def rules_of(connection: Connection, source: str) -> SourceRules | None:
    """As last declared. None if the store has never heard of the source."""
    rules = connection.scalar(select(sources.c.rules).where(sources.c.name == source))
    return None if rules is None else msgspec.json.decode(rules, type=SourceRules)


def list_subjects(
    connection: Connection,
    limit: int,
    after: tuple[str, str] | None = None,
    **equal: str | bool | None,
) -> list[Subject]:
    key = subjects.c.source, subjects.c.subject
    query = select(subjects).where(*matching(subjects, equal)).order_by(*key).limit(limit)
    if equal.get("subject") and not equal.get("source"):
        query = query.where(subjects.c.source.in_(select(sources.c.name)))  # so the key serves
    found = []
    for row in connection.execute(query.where(tuple_(*key) > after) if after else query):
        record = decode_record(row.head)
        fields = row._asdict() | msgspec.structs.asdict(record)
        fields["serialized"] = fields.pop("data") or b""
        found.append(
            Subject(**fields, awaiting_verification=row.awaiting, open_reviews=len(record.reviews))
        )
    return found


def find_subject(connection: Connection, source: str, subject: str) -> Subject | None:
    return next(iter(list_subjects(connection, 1, source=source, subject=subject)), None)


def search_subjects(connection: Connection, name: str, limit: int) -> list[Subject]:
    """In any source: the subject of this name, and those below it, such as `name/parcel`."""
    found = []
    for source in connection.scalars(select(sources.c.name).order_by(sources.c.name)).all():
        found += list_subjects(connection, 1, source=source, subject=name)
        following = list_subjects(connection, limit, (source, f"{name}/"), source=source)
        found += [below for below in following if below.subject.startswith(f"{name}/")]
    return found[:limit]


def due_for_query(connection: Connection, source: str, limit: int) -> list[str]:
    due = select(subjects.c.subject).where(subjects.c.source == source, subjects.c.ask_at <= Now())
    return list(connection.scalars(due.order_by(subjects.c.ask_at).limit(limit)))


def list_log(connection: Connection, limit: int, after: int, **equal: str | None) -> list[LogEntry]:
    page = _numbered(deliveries, after, equal).order_by(deliveries.c.number).limit(limit)
    return list(map(LogEntry.model_validate, connection.execute(page)))


def list_findings(connection: Connection, limit: int, after: int, **equal: str) -> list[Finding]:
    page = _numbered(findings, after, equal).order_by(findings.c.number).limit(limit)
    return list(map(Finding.model_validate, connection.execute(page)))


def latest_findings(
    connection: Connection,
    /,
    limit: int,
    since: datetime | None,
    until: datetime | None,
    **equal: str,
) -> list[Finding]:
    query = _numbered(findings, 0, equal).order_by(findings.c.number.desc()).limit(limit)
    query = query.where(findings.c.at >= since.timestamp()) if since else query
    query = query.where(findings.c.at < until.timestamp()) if until else query
    return list(map(Finding.model_validate, connection.execute(query)))[::-1]


def count_decisions(connection: Connection) -> dict[Decision, int]:
    query = select(deliveries.c.decision, func.count()).group_by(deliveries.c.decision)
    counts = dict(connection.execute(query).all())
    return {decision: counts.get(decision, 0) for decision in Decision}


def _numbered(table: Table, after: int, equal: dict[str, Any]) -> Select[Any]:
    columns = (
        column.label("serialized") if column.name == "data" else column for column in table.c
    )
    return select(*columns).where(table.c.number > after, *matching(table, equal))
