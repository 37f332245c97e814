"""The operator's reads of subjects: their logs, and the claims behind their reviews."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec
from sqlalchemy import Connection, select

from temporal_once._rules.subjects import SourceRules
from temporal_once._store import inbox_views
from temporal_once._store.database import Database
from temporal_once._store.inbox_tables import findings, sources
from temporal_once._store.tables import reviews
from temporal_once.errors import ConfigurationError, DecisionRefused
from temporal_once.inbox import Finding, Inbox, LogEntry, Snapshot, Subject
from temporal_once.operator import queries
from temporal_once.operator.views import (
    Content,
    Delivery,
    Entry,
    FindingView,
    NoSuchItem,
    SubjectDetail,
    SubjectView,
)

View = TypeVar("View", SubjectView, Delivery, FindingView)
LOG_PAGE = 100
LATEST_CLAIMS = 20


class Subjects:
    def __init__(self, database: Database, inbox: Inbox) -> None:
        self._database = database
        self._inbox = inbox

    async def search(self, name: str, limit: int) -> list[SubjectView]:
        def in_each_source(connection: Connection) -> list[Subject]:
            found = []
            for source in connection.scalars(select(sources.c.name).order_by(sources.c.name)).all():
                found += inbox_views.list_subjects(connection, 1, source=source, subject=name)
                following = inbox_views.list_subjects(connection, limit, (source, f"{name}/"))
                found += [
                    s for s in following if s.source == source and s.subject.startswith(f"{name}/")
                ]
            return found[:limit]

        found = await self._database.read(in_each_source) if queries.is_storable(name) else []
        return [SubjectView.model_validate(subject) for subject in found]

    async def one(self, source: str, subject: str) -> SubjectView:
        found = queries.is_storable(source + subject) and await self._inbox.subject(source, subject)
        if not found:
            raise NoSuchItem(f"Source {source!r} has no subject {subject!r}.")
        return await self._with_data(SubjectView, found)

    async def detail(self, source: str, subject: str, after: int) -> SubjectDetail:
        view = await self.one(source, subject)
        entries = await self._inbox.log(
            source=source, subject=subject, after=after, limit=LOG_PAGE + 1
        )
        following = entries.pop() if len(entries) > LOG_PAGE else None

        def findings_meanwhile(connection: Connection) -> list[Finding]:
            about = (findings.c.source == source) & (findings.c.subject == subject)
            query = select(findings.c.number).where(about)
            if after and entries:
                query = query.where(findings.c.at >= entries[0].at.timestamp())
            if following:
                query = query.where(findings.c.at < following.at.timestamp())
            latest = connection.scalars(query.order_by(findings.c.number.desc()).limit(LOG_PAGE))
            numbers = latest.all()
            if not numbers:
                return []
            return inbox_views.list_findings(
                connection, len(numbers), numbers[-1] - 1, source=source, subject=subject
            )

        log: list[Delivery | FindingView] = [await self._with_data(Delivery, e) for e in entries]
        for finding in await self._database.read(findings_meanwhile):
            log.append(await self._with_data(FindingView, finding))
        ours = (reviews.c.source == source) & (reviews.c.subject == subject)
        return SubjectDetail(
            subject=view,
            log=sorted(log, key=lambda line: line.at),
            after=entries[-1].number if following else None,
            reviews=await self._database.read(lambda c: queries.list_reviews(c, ours)),
        )

    async def claims(self, history: Sequence[Entry]) -> list[Delivery]:
        """The deliveries that a review rests on: the first, and the latest of the others."""
        named = sorted({n for step in history for n in (step.detail or {}).get("deliveries", ())})
        shown = named[:1] + named[1:][-LATEST_CLAIMS:]
        entries = await self._database.read(
            lambda c: [entry for n in shown for entry in inbox_views.list_log(c, 1, n - 1)]
        )
        return [await self._with_data(Delivery, entry) for entry in entries]

    async def refusals(
        self, subject: SubjectView, claims: Sequence[Delivery]
    ) -> dict[str, str | None]:
        """For each claim: why it cannot be stored as the subject's state, or None."""
        query = select(sources.c.rules).where(sources.c.name == subject.source)
        stored = await self._database.read(lambda c: c.execute(query).scalar_one())
        rules = msgspec.json.decode(stored, type=SourceRules)

        def refusal(claim: Delivery) -> str | None:
            if claim.subject != subject.subject:
                return "It is about another subject."
            if rules.deltas:
                return "It is a delta, not a whole state."
            if claim.version is not None and claim.version < (subject.version or claim.version):
                return "A later version is stored."
            return claim.data.unreadable if claim.data else None

        return {str(claim.number): refusal(claim) for claim in claims}

    async def claimed(
        self, subject: SubjectView, history: Sequence[Entry], number: int
    ) -> Snapshot:
        claims = {claim.number: claim for claim in await self.claims(history)}
        if number not in claims:
            raise DecisionRefused(f"Delivery {number} is not among the claims: {list(claims)}.")
        claim = claims[number]
        if refusal := (await self.refusals(subject, [claim]))[str(number)]:
            raise DecisionRefused(f"Delivery {number} cannot be stored. {refusal}")
        return Snapshot(claim.state, claim.version, claim.data.value if claim.data else None)

    async def _with_data(self, kind: type[View], item: Subject | LogEntry | Finding) -> View:
        try:
            data = Content(value=await self._inbox.data(item)) if item.serialized else None
        except ConfigurationError as error:
            data = Content(unreadable=str(error))
        return kind.model_validate(item).model_copy(update={"data": data})
