"""Settles subjects: by their source's status query, or by a person's decision."""

import asyncio
import inspect
import secrets
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection

from temporal_once._rules import subjects
from temporal_once._rules.messages import QUERY_SECONDS
from temporal_once._rules.reviews import Signature
from temporal_once._rules.subjects import FindingOutcome, Report
from temporal_once._store.database import Database
from temporal_once._store.inbox_ledger import Ledger, due_subjects
from temporal_once._store.inbox_views import SubjectReview, find_subject, list_reviews
from temporal_once.errors import DecisionRefused
from temporal_once.inbox.events import (
    InvalidEvent,
    Snapshot,
    checked_data,
    checked_text,
    checked_version,
)
from temporal_once.inbox.serialization import DataSerializer
from temporal_once.inbox.sources import Source

_TURN_SECONDS = QUERY_SECONDS + 5  # time for the query, and to store its answer
_WAIT_FOR_TURN_SECONDS = 0.2


async def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function of either kind without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await asyncio.to_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result


class SubjectVerifier:
    def __init__(self, database: Database, serializer: DataSerializer) -> None:
        self._database = database
        self._serializer = serializer

    async def take_due(self, source: str, limit: int) -> list[str]:
        """Subjects to query now. Each falls due again unless an answer settles it."""

        def take(connection: Connection) -> list[str]:
            ledger = Ledger(connection, source)
            ledger.load_heads(due_subjects(connection, source, limit))
            heads = ledger.heads.values()
            ledger.request_reviews([subjects.schedule_query(head, ledger.now) for head in heads])
            ledger.save()
            return [head.subject for head in heads if head.asker_stops_at <= ledger.now]

        if not await self._database.read(lambda c: due_subjects(c, source, 1)):
            return []
        return await self._database.write(take)

    async def query(self, source: Source, subject: str) -> None:
        """Wait for the subject's turn, run the status query, and take its answer."""
        assert source.query
        token = secrets.randbits(62)
        workflow_id = source.workflow_of(subject)

        def begin(connection: Connection) -> float | None:
            ledger = Ledger(connection, source.name)
            head = ledger.head(subject)
            if head.asker_stops_at > ledger.now:
                return None
            head.asker, head.asker_stops_at = token, ledger.now + _TURN_SECONDS
            if workflow_id:
                ledger.workflows[subject] = self._serializer.namespace, workflow_id
            ledger.save()
            return ledger.now

        def end(connection: Connection, answer: tuple[Report | None, bytes] | None) -> None:
            ledger = Ledger(connection, source.name)
            head = ledger.head(subject)
            if head.asker != token:
                return  # a later query has begun, and this answer may be older than that one's
            head.asker, head.asker_stops_at = None, 0.0
            if answer:
                assert began is not None
                report, serialized = answer
                was_wanted = head.ask_at is not None
                settlement = subjects.answer(source.rules, head, report, began, ledger.now)
                if settlement.outcome is FindingOutcome.CHANGED:
                    ledger.data[subject] = serialized
                if was_wanted or settlement.closes or settlement.outcome is FindingOutcome.CHANGED:
                    ledger.record_finding(subject, settlement, report, serialized, began=began)
            ledger.save()

        while (began := await self._database.write(begin)) is None:  # noqa: ASYNC110
            await asyncio.sleep(_WAIT_FOR_TURN_SECONDS)
        answer = None
        try:
            async with asyncio.timeout(QUERY_SECONDS):
                snapshot = await run(source.query, subject)
            answer = await self._read_answer(source, subject, snapshot, workflow_id)
        finally:
            await self._database.write(lambda connection: end(connection, answer))

    async def requery(self, source: str, subject: str) -> None:
        def want(connection: Connection) -> None:
            if not find_subject(connection, source, subject):
                raise DecisionRefused(f"Source {source!r} has no subject {subject!r}.")
            ledger = Ledger(connection, source)
            ledger.head(subject).want_query(ledger.now)
            ledger.save()

        await self._database.write(want)

    async def resolve(
        self, review: SubjectReview, signature: Signature, revision: int, state: Snapshot | None
    ) -> None:
        report, serialized = None, b""
        if state:
            found = await self._database.read(
                lambda c: find_subject(c, review.source, review.subject)
            )
            try:
                version = None if state.version is None else checked_version(state.version)
                report, serialized = await self._report(
                    review.subject, version, state, found.workflow_id if found else None
                )
            except InvalidEvent as error:
                raise DecisionRefused(str(error)) from None

        def decide(connection: Connection) -> None:
            ledger = Ledger(connection, review.source)
            if not list_reviews(connection, 1, 0, False, id=review.id):
                raise DecisionRefused(f"Review {review.id} is already closed.")
            if report and report.version is not None and not ledger.rules.versioned:
                raise DecisionRefused(f"Source {review.source!r} has no versions. Give none.")
            head = ledger.head(review.subject)
            settlement = subjects.resolve(head, review.kind, revision, report)
            if report:
                ledger.data[review.subject] = serialized
            decided = head.state and Report(head.version, head.state, "", bool(serialized))
            ledger.record_finding(
                review.subject, settlement, decided or None, serialized, signature=signature
            )
            ledger.save()

        await self._database.write(decide)

    async def _read_answer(
        self, source: Source, subject: str, snapshot: object, workflow_id: str | None
    ) -> tuple[Report | None, bytes]:
        if snapshot is None:
            return None, b""
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"The status query of {source.name!r} must return a Snapshot or None.")
        version = source.version_of(snapshot.version)
        if source.versions and version is None:
            raise TypeError(f"The status query of {source.name!r} must give the subject's version.")
        return await self._report(subject, version, snapshot, workflow_id)

    async def _report(
        self, subject: str, version: int | None, snapshot: Snapshot, workflow_id: str | None
    ) -> tuple[Report, bytes]:
        state, data = checked_text("state", snapshot.state), checked_data(snapshot.data)
        digest = (await self._serializer.digester(self._database))(subject, version, state, data)
        report = Report(version, state, digest, data is not None)
        return report, await self._serializer.serialize(data, workflow_id)
