"""The operator's API."""

import asyncio
import unicodedata
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, Self, get_args

from msgspec.structs import replace
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from temporal_once._audit.entries import Entries
from temporal_once._audit.run import DEFAULT_LAG, MAX_BREAKS, Audit, AuditReport
from temporal_once._guard.activity import GuardedActivity
from temporal_once._guard.declaration import require_declaration
from temporal_once._guard.guard import DEFAULT_LEASE
from temporal_once._guard.payloads import TEMPORAL_PAYLOAD_LIMIT, Payloads
from temporal_once._rules import decisions
from temporal_once._rules.audit import Compare
from temporal_once._rules.record import Change, Definition, Policy, Record
from temporal_once._rules.reviews import ReviewKind, Signature
from temporal_once._rules.sending import Outcome, OutcomeKind
from temporal_once._rules.states import State
from temporal_once._rules.text import is_storable
from temporal_once._rules.trust import with_safe_times
from temporal_once._store import (
    audit,
    definitions,
    erasing,
    integrity,
    operations,
    reviews,
    search,
    statistics,
)
from temporal_once._store.database import LONG_TIMEOUT, Database, DatabaseLike
from temporal_once._store.erasing import Erasure
from temporal_once._store.operation_views import find_operation, history_of
from temporal_once._store.protocol import reread
from temporal_once._store.search import Filter
from temporal_once._store.serialization import Origin
from temporal_once._store.store import SqlStore
from temporal_once._store.views import (
    Entry,
    Interval,
    NoSuchItem,
    OperationView,
    Overview,
    Page,
    Review,
    Subject,
)
from temporal_once._worker.purging import purge
from temporal_once.errors import ConfigurationError, DecisionRefused
from temporal_once.inbox import Inbox, Snapshot
from temporal_once.operator import doctor
from temporal_once.operator.contents import Contents, require_like, shape
from temporal_once.operator.subjects import Subjects
from temporal_once.operator.views import Check, OperationDetail, ReviewDetail, SubjectDetail

Resolution = Literal["applied", "not_applied", "acknowledged"]
NO_RESULT: Any = object()
_EXAMPLES = 5
_LARGEST_PAGE = 1_000
_TIMEOUT = 60.0  # its counts grow with the store, and no lease is running out


class Operator:
    """Use it as `async with Operator(url) as operator`. It never creates a database.

    `data_converter` must be the workers' own if they use a codec.
    """

    def __init__(
        self, database: DatabaseLike, *, data_converter: DataConverter = pydantic_data_converter
    ) -> None:
        self._database = Database(database, timeout=_TIMEOUT, allow_standby=True)
        self._store = SqlStore(self._database)
        self._payloads = Payloads(self._store, data_converter, TEMPORAL_PAYLOAD_LIMIT)
        self._contents = Contents(self._store, self._payloads.serializers)
        self._data_converter = data_converter
        self._inbox = Inbox(self._database, data_converter=data_converter, create=False)
        self._subjects = Subjects(self._database, self._inbox)

    async def __aenter__(self) -> Self:
        try:
            await self._store.open(create=False)
        except BaseException:
            await self._store.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()

    async def page(self, wanted: Filter, *, before: int | None = None, limit: int = 50) -> Page:
        """One bounded read, newest first."""
        size = max(1, min(limit, _LARGEST_PAGE))
        return await self._database.read(search.page, wanted, before, size)

    async def pages(
        self, wanted: Filter, *, before: int | None = None, limit: int = 100
    ) -> AsyncIterator[Page]:
        """As many pages as it takes to find `limit` operations, or to reach the oldest."""
        while limit > 0:
            page = await self.page(wanted, before=before, limit=limit)
            yield page
            before, limit = page.before, limit - len(page.operations)
            if before is None:
                return

    async def operations(
        self, *, before: int | None = None, limit: int = 100, **wanted: Any
    ) -> list[OperationView]:
        """Newest first. The other keywords are those of `Filter`."""
        pages = self.pages(Filter(**wanted), before=before, limit=limit)
        return [operation async for page in pages for operation in page.operations]

    async def show(self, operation: str, *, payloads: bool = False) -> OperationDetail:
        """An operation and its history. `payloads` decodes its request, result and evidence."""
        # The view is read first, so its revision never covers something that is not shown.
        view = await self._database.read(find_operation, operation)
        rows, its_reviews, undo = await self._database.read(history_of, view)
        record = await self._record(view.id) if payloads else None
        timeline = []
        for row in rows:
            evidence = record and row.evidence and await self._contents.read(record, row.evidence)
            timeline.append(Entry.model_validate(row._asdict() | {"evidence": evidence or None}))
        definition = (await self.definitions()).get(view.name)
        return OperationDetail(
            operation=view,
            timeline=timeline,
            reviews=its_reviews,
            has_query=bool(definition and definition.policy.has_query),
            undo=undo,
            payloads=await self._contents.of(record) if record else {},
        )

    async def reviews(
        self,
        *,
        include_closed: bool = False,
        kind: str | None = None,
        after: int = 0,
        limit: int | None = None,
    ) -> list[Review]:
        """Of operations and of subjects, oldest first. `after` is the id of the last one seen."""
        return await self._database.read(
            reviews.list_reviews,
            include_closed=include_closed,
            kind=kind or None,
            after=after,
            limit=limit,
        )

    async def count_reviews(self) -> int:
        """How many are open."""
        return await self._database.read(reviews.count_open)

    async def review(self, review: int) -> Review:
        if found := await self._database.read(reviews.find_review, review):
            return found
        raise NoSuchItem(f"There is no review {review}.")

    async def review_history(self, review: int) -> list[Entry]:
        return (await self._database.read(reviews.histories, [review]))[review]

    async def subjects(self, name: str, *, limit: int = 20) -> list[Subject]:
        """In any source: the subject of this name, and those below it, such as `name/parcel`."""
        return await self._subjects.search(name.strip(), limit)

    async def subject(self, source: str, subject: str, *, after: int = 0) -> SubjectDetail:
        return await self._subjects.detail(source, subject, max(0, min(after, reviews.LARGEST_ID)))

    async def overview(self) -> Overview:
        return await self._database.read(statistics.overview)

    async def doubts(self, span: timedelta, *, intervals: int = 24) -> list[Interval]:
        """Doubts opened and settled in the last `span`."""
        return await self._database.read(statistics.doubts, span, intervals)

    async def definitions(self) -> dict[str, Definition]:
        """What workers have declared, by the operation's name."""
        return await self._database.read(definitions.load)

    async def show_review(self, review: int) -> ReviewDetail:
        """A review with its evidence decoded, and what could be decided about it now."""
        # The review is read first, so its revision never covers evidence that is not shown.
        found = await self.review(review)
        history = await self.review_history(review)
        if found.is_of_the_store or found.lacks_record:
            return ReviewDetail(review=found, history=history, refusals={"acknowledged": None})
        if found.operation is None:
            subject = await self._subjects.one(found.source or "", found.subject or "")
            claims = await self._subjects.claims(history)
            return ReviewDetail(
                review=found,
                history=history,
                subject=subject,
                claims=claims,
                refusals=await self._subjects.refusals(subject, claims),
            )
        detail = await self.show(found.operation, payloads=True)
        if found.closed_at:
            return ReviewDetail(review=found, history=history, operation=detail)
        record = await self._record(found.operation)
        refusals: dict[str, str | None] = dict.fromkeys(get_args(Resolution))
        for resolution in refusals:
            try:
                await self._decide(record, found, resolution)
            except DecisionRefused as refusal:
                refusals[resolution] = str(refusal).replace(f" {record.id}", "")
        results = await self._recent_results(record.name)
        return ReviewDetail(
            review=found,
            history=history,
            operation=detail,
            refusals=refusals,
            result_shape=shape(results[0]) if results else None,
        )

    async def resolve(
        self,
        review: int,
        resolution: Resolution,
        *,
        seen: int | None,
        by: str,
        reason: str,
        result: Any = NO_RESULT,
        any_shape: bool = False,
    ) -> OperationView | None:
        """Close an operation's review, and wake the workflows that wait on the operation.

        A review of the whole store can only be acknowledged, and gives None.

        Args:
            seen: The operation's revision when you looked. If it has changed, this is refused.
            result: For "applied": what the activity would have returned.
            any_shape: Accept a result that lacks fields which recent results all have.
        """
        signature = decisions.sign(by, reason)
        found = await self._open_review(review)
        if found.is_of_the_store:
            if resolution != "acknowledged":
                raise DecisionRefused(f"Review {review} is about the whole store. Acknowledge it.")
            if not await self._database.write(integrity.close_gap, seen, resolution, signature):
                raise DecisionRefused("The store has lost more since you looked. Look again.")
            return None
        if found.lacks_record:
            await self._database.write(audit.acknowledge, review, resolution, seen, signature)
            return None
        if found.operation is None:
            raise DecisionRefused(f"Review {review} is about a subject. Decide on its state.")
        record = await self._as_seen(found.operation, seen)
        if record.revision != found.revision:
            raise decisions.stale(record)
        change = await self._decide(record, found, resolution)
        if resolution == "applied" and not decisions.means_undone(record.state, found.kind):
            if result is NO_RESULT:
                raise DecisionRefused("Give the result that the activity would have returned.")
            if not any_shape:
                require_like(result, await self._recent_results(record.name))
            outcome = await self._payloads.success(record, result)
            change = await self._decide(record, found, resolution, outcome)
        elif result is not NO_RESULT and resolution != "applied":
            raise DecisionRefused(f"Only 'applied' takes a result, and this is {resolution!r}.")
        return await self._commit(change, signature)

    async def resolve_subject(
        self,
        review: int,
        *,
        seen: int,
        by: str,
        reason: str,
        claim: int | None = None,
        state: Snapshot | None = None,
    ) -> None:
        """Close a subject's review. Without `claim` or `state`, the stored state stands.

        Args:
            claim: The number of the delivery, among the review's claims, that tells the truth.
            state: What to store, if none of them does.
        """
        found = await self._open_review(review)
        if found.subject is None:
            raise DecisionRefused(
                f"Review {review} is about an operation, or the store. Decide whether it was "
                "applied, or acknowledge it."
            )
        subject = await self._subjects.one(found.source or "", found.subject or "")
        if claim is not None:
            if state:
                raise DecisionRefused("Give a claim or a state, not both.")
            state = await self._subjects.claimed(subject, await self.review_history(review), claim)
        # The decision is serialized in the context of the subject's own namespace.
        inbox = Inbox(
            self._database,
            data_converter=self._data_converter,
            namespace=subject.namespace,
            create=False,
        )
        try:
            await inbox.resolve(review, by=by, reason=reason, revision=seen, state=state)
        except ConfigurationError as error:
            raise DecisionRefused(str(error)) from None

    async def reopen(self, operation: str, *, seen: int, by: str, reason: str) -> OperationView:
        """Let a declined or voided operation be sent again, under a new id."""
        signature = decisions.sign(by, reason)
        record = await self._as_seen(operation, seen)
        return await self._commit(decisions.reopened(record, await self._policy(record)), signature)

    async def import_operation(
        self,
        activity: Callable[..., Any],
        *args: Any,
        result: Any,
        by: str,
        reason: str,
        namespace: str | None = None,
    ) -> OperationView:
        """Record an effect from before the guard, or from a lost record, so that its undo works.

        Args:
            activity: The guarded function or method. It is not run.
            args: Its arguments, which give the key. They and the result may be plain JSON.
            namespace: Where its workflows run. By default, where the latest operation's did.
        """
        signature = decisions.sign(by, reason)
        guarded = GuardedActivity(
            require_declaration(activity, "An import"), activity, DEFAULT_LEASE
        )
        guarded.scope = (await self._store.status()).scope or ""
        latest = next(iter(await self.operations(limit=1)), None)
        place = namespace or (latest.namespace if latest else "default")
        origin = Origin(place, "import", guarded.activity_name, latest.task_queue if latest else "")
        try:
            request = await self._payloads.request(guarded, origin, args, typed=False)
            record = await reread(self._store, request.blank)
            await self._payloads.require_same_meaning(request, record)
        except ApplicationError as error:
            if not error.non_retryable:
                raise
            raise DecisionRefused(error.message) from None
        policy = await self._policy(record)
        await self._require_codec(record if record.revision else replace(record, request=None))
        serializer = self._payloads.serializers.of(record)
        try:
            serializer.decode(
                serializer.converter.to_payloads([result])[0], guarded.parameters.result_hint
            )
        except Exception as error:
            raise DecisionRefused(
                f"The result does not fit what {guarded.name} returns ({type(error).__name__})."
            ) from None
        outcome = await self._payloads.success(record, result)
        change = decisions.imported(record, policy, outcome, request.payloads_for(record))
        closes = (*change.closes, ReviewKind.UNKNOWN)
        return await self._commit(replace(change, closes=closes), signature)

    async def audit(
        self,
        name: str,
        entries: Entries,
        *,
        since: datetime,
        until: datetime | None = None,
        lag: timedelta = DEFAULT_LAG,
        compare: Compare | None = None,
        max_breaks: int | None = MAX_BREAKS,
        dry_run: bool = False,
    ) -> AuditReport:
        """Compare the provider's entries with an activity's operations. Breaks open reviews.

        Args:
            since, until: What succeeded in between, and over `lag` ago, must have an entry.
            max_breaks: With more, it raises `AuditRefused` and records nothing.
        """
        run = Audit(self._store, self._data_converter, name, compare or Compare(), lag, max_breaks)
        return await run.run(entries, since, until, dry_run=dry_run)

    async def recheck(self, operation: str) -> bool:
        """Have a worker ask the provider again. False if it is settled, or has no status query."""
        detail = await self.show(operation)
        ids = [detail.operation.id]
        return detail.has_query and bool(await self._database.write(operations.check_soon, ids))

    async def recheck_subject(self, source: str, subject: str) -> None:
        """Have a worker run the source's status query again."""
        await self._subjects.one(source, subject)
        await self._inbox.requery(source, subject)

    async def purge(
        self,
        client: Client,
        *,
        dry_run: bool = False,
        progress: Callable[[int], object] = lambda purged: None,
    ) -> int:
        """Delete the settled records that have outlived their retention. Returns how many.

        Temporal is asked about their callers: a record is kept while any of them is open.
        """
        total = 0
        async for purged in purge(self._database, client, dry_run=dry_run):
            progress(total := total + purged)
        return total

    async def erase(
        self,
        *,
        key: Mapping[str, str] | None = None,
        subject: str | None = None,
        source: str | None = None,
        by: str,
        reason: str,
        dry_run: bool = False,
    ) -> Erasure:
        """Remove one customer's or order's data for good. It is refused if any is unsettled.

        Args:
            key: Values of key fields, as in `Filter`. The operations' undos and subjects go too.
            subject: A subject and those below it, in `source` or else in every source.
            reason: It is stored with `by`, so it should not name the customer.
        """
        signature, key = decisions.sign(by, reason), dict(key or {})
        given = [*key, *key.values(), *([] if subject is None else [subject])]
        if not given or not all(isinstance(t, str) and t.strip() and is_storable(t) for t in given):
            raise DecisionRefused("Say what to erase: a key field's value, or a subject, as text.")
        subject = subject and unicodedata.normalize("NFC", subject)
        slowly = partial(self._database.transact, timeout=LONG_TIMEOUT)
        erasure = await slowly(lambda c: erasing.find(c, key, subject, source), writes=False)
        await self._database.read(erasing.require_settled, erasure)
        if not dry_run:
            await slowly(lambda connection: erasing.erase(connection, erasure, signature))
        return erasure

    async def mark_restored(self) -> None:
        """Say that records may be missing, where the workers cannot tell by themselves."""
        await self._database.write(integrity.mark_restored)

    async def diagnose(
        self, client: Client | None, *, max_result_bytes: int = TEMPORAL_PAYLOAD_LIMIT
    ) -> list[Check]:
        """Check what waits in the store and, with a client, the sweepers."""
        return await doctor.diagnose(self._database, client, max_result_bytes)

    async def _decide(
        self, record: Record, review: Review, resolution: str, outcome: Outcome | None = None
    ) -> Change:
        policy, kind = await self._policy(record), review.kind
        match resolution:
            case "applied":
                change = decisions.applied(
                    record, policy, kind, outcome or Outcome(OutcomeKind.SUCCEEDED)
                )
                if outcome is None and not decisions.means_undone(record.state, kind):
                    await self._require_codec(record)
                return change
            case "not_applied":
                record = with_safe_times(record, policy, await self._store.status())
                return decisions.not_applied(record, policy, kind)
            case "acknowledged":
                return decisions.acknowledged(record, policy, kind)
        raise DecisionRefused(f"{resolution!r} is not applied, not_applied or acknowledged.")

    async def _require_codec(self, record: Record) -> None:
        await self._contents.require_codec(record)
        if not self._data_converter.payload_codec:
            # This record may date from before the workers had a codec.
            for latest in (await self._recent(record.name))[:1]:
                await self._contents.require_codec(latest)

    async def _recent(self, name: str, state: State | None = None) -> list[Record]:
        page = await self.page(Filter(name=name, state=state), limit=_EXAMPLES)
        records = await asyncio.gather(*(self._store.read(view.id) for view in page.operations))
        return [record for record in records if record and record.request]

    async def _recent_results(self, name: str) -> list[Any]:
        succeeded = await self._recent(name, State.SUCCEEDED)
        results = [await self._contents.read(r, r.result) for r in succeeded if r.result]
        return [result.value for result in results if not result.unreadable]

    async def _open_review(self, review: int) -> Review:
        found = await self.review(review)
        if found.closed_at:
            raise DecisionRefused(f"Review {review} is closed already, as {found.resolution}.")
        return found

    async def _record(self, id: str) -> Record:
        record = await self._store.read(id)
        if record is None:
            raise NoSuchItem(f"There is no operation {id}.")
        return record

    async def _as_seen(self, operation: str, seen: int | None) -> Record:
        view = await self._database.read(find_operation, operation)
        record = await self._record(view.id)
        if record.revision != seen:
            raise decisions.stale(record)
        return record

    async def _policy(self, record: Record) -> Policy:
        definition = (await self.definitions()).get(record.name)
        if definition is None:
            raise DecisionRefused(
                f"No worker has declared {record.name!r}. Start one that runs it."
            )
        return definition.policy

    async def _commit(self, change: Change, signature: Signature) -> OperationView:
        if not await self._store.write(decisions.signed(change, signature)):
            raise decisions.stale(change.record)
        return await self._database.read(find_operation, change.record.id)
