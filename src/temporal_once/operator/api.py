"""The operator's API: the reader, and the decisions."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal, get_args

from sqlalchemy import update
from temporalio.client import Client

from temporal_once._guard.payloads import TEMPORAL_PAYLOAD_LIMIT
from temporal_once._rules import decisions
from temporal_once._rules.record import Change, Policy, Record
from temporal_once._rules.reviews import ReviewKind, Signature
from temporal_once._rules.sending import Outcome, OutcomeKind
from temporal_once._rules.states import State
from temporal_once._store import housekeeping, tables
from temporal_once._store.clock import Now
from temporal_once.errors import ConfigurationError, DecisionRefused
from temporal_once.inbox import Inbox, Snapshot
from temporal_once.operator import doctor, queries
from temporal_once.operator.contents import require_like, shape
from temporal_once.operator.reading import Reader
from temporal_once.operator.search import Filter
from temporal_once.operator.views import Check, OperationView, Review, ReviewDetail

Resolution = Literal["applied", "not_applied", "acknowledged"]
NO_RESULT: Any = object()
_EXAMPLES = 5


class Operator(Reader):
    """Use it as `async with Operator(url) as operator`. It never creates a database.

    `data_converter` must be the workers' own if they use a codec.
    """

    async def show_review(self, review: int) -> ReviewDetail:
        """A review with its evidence decoded, and what could be decided about it now."""
        # The review is read first, so its revision never covers evidence that is not shown.
        found = await self.review(review)
        history = await self.review_history(review)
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
    ) -> OperationView:
        """Close an operation's review, and wake the workflows that wait on the operation.

        Args:
            seen: The operation's revision when you looked. If it has changed, this is refused.
            result: For "applied": what the activity would have returned.
            any_shape: Accept a result that lacks fields which recent results all have.
        """
        signature = decisions.sign(by, reason)
        found = await self._open_review(review)
        if found.operation is None:
            raise DecisionRefused(f"Review {review} is about a subject. Decide on its state.")
        record = await self._as_seen(found.operation, seen)
        if record.revision != found.revision:
            raise decisions.stale(record)
        change = await self._decide(record, found, resolution)
        if resolution == "applied" and record.state is not State.UNDOING:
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
        if found.operation:
            raise DecisionRefused(
                f"Review {review} is about an operation. Decide whether it was applied."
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

    async def recheck(self, operation: str) -> bool:
        """Have a worker ask the provider again. False if it is settled, or has no status query."""
        detail = await self.show(operation)
        return detail.has_query and await self._database.write(
            lambda connection: housekeeping.look_soon(connection, detail.operation.id)
        )

    async def recheck_subject(self, source: str, subject: str) -> None:
        """Have a worker run the source's status query again."""
        await self._subjects.one(source, subject)
        await self._inbox.requery(source, subject)

    async def purge(
        self, *, dry_run: bool = False, progress: Callable[[int], object] = lambda purged: None
    ) -> int:
        """Delete the settled records that have outlived their retention. Returns how many."""
        if dry_run:
            return await self._database.read(housekeeping.count_purgeable)
        total = 0
        while purged := await self._database.write(housekeeping.purge):
            total += purged
            progress(total)
        return total

    async def mark_restored(self) -> None:
        """Say that records may be missing. Call it while the workers are stopped.

        A retry of an activity scheduled before now, if it has no record, is then put in doubt.
        """
        guarded_from_now = update(tables.definitions).values(first_guarded_at=Now())
        await self._database.write(lambda connection: connection.execute(guarded_from_now))

    async def diagnose(
        self, client: Client | None, *, max_result_bytes: int = TEMPORAL_PAYLOAD_LIMIT
    ) -> list[Check]:
        """Check what waits in the store and, with a client, the sweepers."""
        return await doctor.diagnose(self._database, client, max_result_bytes)

    async def _decide(
        self, record: Record, review: Review, resolution: str, outcome: Outcome | None = None
    ) -> Change:
        policy, kind = await self._policy(record), ReviewKind(review.kind)
        match resolution:
            case "applied":
                change = decisions.applied(
                    record, policy, kind, outcome or Outcome(OutcomeKind.SUCCEEDED)
                )
                if outcome is None and record.state is not State.UNDOING:
                    await self._require_codec(record)
                return change
            case "not_applied":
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

    async def _as_seen(self, operation: str, seen: int | None) -> Record:
        view = await self._database.read(lambda c: queries.operation(c, operation))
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
        return await self._database.read(lambda c: queries.operation(c, change.record.id))
