"""The operator's reads of subjects: their logs, and the claims behind their reviews."""

from collections.abc import Sequence
from typing import Any, TypeVar

from temporal_once._rules.notifications import Reason
from temporal_once._rules.text import is_storable
from temporal_once._store import reviews, subjects
from temporal_once._store.database import Database
from temporal_once._store.tables import EXPIRED
from temporal_once._store.views import (
    Content,
    Entry,
    Finding,
    LogEntry,
    NoSuchItem,
    Subject,
    SubjectData,
)
from temporal_once.errors import ConfigurationError, DecisionRefused
from temporal_once.inbox import Inbox, Snapshot
from temporal_once.operator.views import SubjectDetail

Item = TypeVar("Item", bound=SubjectData)
LOG_PAGE = 100
LATEST_CLAIMS = 20


class Subjects:
    def __init__(self, database: Database, inbox: Inbox) -> None:
        self._database = database
        self._inbox = inbox

    async def search(self, name: str, limit: int) -> list[Subject]:
        if not is_storable(name):
            return []
        return await self._database.read(subjects.search_subjects, name, limit)

    async def one(self, source: str, subject: str) -> Subject:
        found = is_storable(source + subject) and await self._inbox.subject(source, subject)
        if not found:
            raise NoSuchItem(f"Source {source!r} has no subject {subject!r}.")
        return await self._with_data(found)

    async def detail(self, source: str, subject: str, after: int) -> SubjectDetail:
        view = await self.one(source, subject)
        entries = await self._inbox.log(
            source=source, subject=subject, after=after, limit=LOG_PAGE + 1
        )
        following = entries.pop() if len(entries) > LOG_PAGE else None
        since = entries[0].at if after and entries else None
        about: dict[str, Any] = {"source": source, "subject": subject}
        findings = await self._database.read(
            subjects.latest_findings, LOG_PAGE, since, following.at if following else None, **about
        )
        log: list[LogEntry | Finding] = [*entries, *findings]
        return SubjectDetail(
            subject=view,
            log=[await self._with_data(line) for line in sorted(log, key=lambda line: line.at)],
            after=entries[-1].number if following else None,
            reviews=await self._database.read(reviews.list_reviews, **about),
        )

    async def claims(self, history: Sequence[Entry]) -> list[LogEntry]:
        """The deliveries that a review rests on: the first, and the latest of the others."""
        named = sorted({n for step in history for n in (step.detail or {}).get("deliveries", ())})
        shown = named[:1] + named[1:][-LATEST_CLAIMS:]
        entries = await self._database.read(
            lambda c: [entry for n in shown for entry in subjects.list_log(c, 1, n - 1)]
        )
        return [await self._with_data(entry) for entry in entries]

    async def refusals(self, subject: Subject, claims: Sequence[LogEntry]) -> dict[str, str | None]:
        """For each claim: why it cannot be stored as the subject's state, or None."""
        rules = await self._database.read(subjects.rules_of, subject.source)

        def refusal(claim: LogEntry) -> str | None:
            if claim.reason is Reason.UNUSABLE:
                return (
                    "It could not be read, so it names no state. Give one, or keep the stored one."
                )
            if claim.subject != subject.subject:
                return "It is about another subject."
            if rules and rules.deltas:
                return "It is a delta, not a whole state."
            if claim.version is not None and claim.version < (subject.version or claim.version):
                return "A later version is stored."
            return claim.data.unreadable if claim.data else None

        return {str(claim.number): refusal(claim) for claim in claims}

    async def claimed(self, subject: Subject, history: Sequence[Entry], number: int) -> Snapshot:
        claims = {claim.number: claim for claim in await self.claims(history)}
        if number not in claims:
            raise DecisionRefused(f"Delivery {number} is not among the claims: {list(claims)}.")
        claim = claims[number]
        if refusal := (await self.refusals(subject, [claim]))[str(number)]:
            raise DecisionRefused(f"Delivery {number} cannot be stored. {refusal}")
        return Snapshot(claim.state, claim.version, claim.data.value if claim.data else None)

    async def _with_data(self, item: Item) -> Item:
        if item.serialized == EXPIRED:
            gone = Content(unreadable="Its data was dropped after the source's retention.")
            return item.model_copy(update={"data": gone})
        try:
            data = Content(value=await self._inbox.data(item)) if item.serialized else None
        except ConfigurationError as error:
            data = Content(unreadable=str(error))
        return item.model_copy(update={"data": data})
