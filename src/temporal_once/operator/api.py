"""The operator's API."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self

from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

from temporal_once.errors import DecisionRefused
from temporal_once.guard.payloads import TEMPORAL_PAYLOAD_LIMIT, Payloads
from temporal_once.operator import queries
from temporal_once.operator.views import Entry, NoSuchItem, OperationDetail, OperationView, Review
from temporal_once.rules import decisions
from temporal_once.rules.record import Change, Policy, Record, ReviewKind, Signature, State
from temporal_once.store import definitions, housekeeping, tables
from temporal_once.store.database import DatabaseLike
from temporal_once.store.reviews import IS_OPEN
from temporal_once.store.sql import SqlStore

Resolution = Literal["applied", "not_applied", "acknowledged"]
NO_RESULT: Any = object()
_PURGE_BATCH = 500


class Operator:
    """Use it as `async with Operator(url) as operator`. It never creates a database.

    `data_converter` must be the workers' own if they use a codec.
    """

    def __init__(
        self, database: DatabaseLike, *, data_converter: DataConverter = pydantic_data_converter
    ) -> None:
        self._store = SqlStore(database)
        self._database = self._store.database
        self._payloads = Payloads(self._store, data_converter, TEMPORAL_PAYLOAD_LIMIT)

    async def __aenter__(self) -> Self:
        try:
            await self._store.open(create=False)
        except BaseException:
            await self._store.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()

    async def operations(
        self,
        *,
        state: State | str | None = None,
        name: str | None = None,
        search: str | None = None,
        limit: int = 100,
    ) -> list[OperationView]:
        """Newest first. `search` is the whole value of a key field, or a workflow id."""
        which = [queries.has_term(term) for term in (name, search) if term]
        which += [tables.operations.c.name == name] if name else []
        which += [tables.operations.c.state == State(state).value] if state else []
        return await self._database.read(lambda c: queries.list_operations(c, *which, limit=limit))

    async def show(self, operation: str) -> OperationDetail:
        return await self._database.read(lambda c: queries.detail(c, operation))

    async def reviews(
        self, *, include_closed: bool = False, limit: int | None = None
    ) -> list[Review]:
        """Oldest first."""
        which = () if include_closed else (IS_OPEN,)
        return await self._database.read(lambda c: queries.list_reviews(c, *which, limit=limit))

    async def review(self, review: int) -> Review:
        return await self._database.read(lambda c: queries.review(c, review))

    async def review_history(self, review: int) -> list[Entry]:
        return await self._database.read(lambda c: queries.history(c, review))

    async def resolve(
        self,
        review: int,
        resolution: Resolution,
        *,
        seen: int | None,
        by: str,
        reason: str,
        result: Any = NO_RESULT,
    ) -> OperationView:
        """Close an operation's review, and wake the workflows that wait on the operation.

        Args:
            seen: The operation's revision when you looked. If it has changed, this is refused.
            result: For "applied": what the activity would have returned.
        """
        signature = decisions.sign(by, reason)
        found = await self.review(review)
        if found.operation is None:
            raise DecisionRefused(f"Review {review} is about a subject. Resolve it in the inbox.")
        if found.closed_at:
            raise DecisionRefused(f"Review {review} is closed already, as {found.resolution}.")
        record, policy = await self._as_seen(found.operation, seen)
        if record.revision != found.revision:
            raise decisions.stale(record)
        kind = ReviewKind(found.kind)
        if resolution == "applied":
            if result is NO_RESULT and record.state is not State.UNDOING:
                raise DecisionRefused("Give the result that the activity would have returned.")
            ending = await self._payloads.success(record, None if result is NO_RESULT else result)
            change = decisions.applied(record, policy, kind, ending)
        elif resolution == "not_applied":
            change = decisions.not_applied(record, policy, kind)
        elif resolution == "acknowledged":
            change = decisions.acknowledged(record, policy, kind)
        else:
            raise DecisionRefused(f"{resolution!r} is not applied, not_applied or acknowledged.")
        return await self._commit(change, signature)

    async def reopen(self, operation: str, *, seen: int, by: str, reason: str) -> OperationView:
        """Let a declined or voided operation be sent again, under a new id."""
        signature = decisions.sign(by, reason)
        return await self._commit(
            decisions.reopened(*await self._as_seen(operation, seen)), signature
        )

    async def recheck(self, operation: str) -> bool:
        """Have a worker ask the provider again. False if the operation is settled."""
        return await self._database.write(
            lambda c: housekeeping.look_soon(c, queries.operation_id(c, operation))
        )

    async def purge(
        self, *, dry_run: bool = False, progress: Callable[[int], object] = lambda purged: None
    ) -> int:
        """Delete the settled records that have outlived their retention. Returns how many."""
        if dry_run:
            return await self._database.read(housekeeping.count_purgeable)
        total = 0
        while purged := await self._database.write(partial(housekeeping.purge, limit=_PURGE_BATCH)):
            total += purged
            progress(total)
        return total

    async def _as_seen(self, operation: str, seen: int | None) -> tuple[Record, Policy]:
        id = await self._database.read(lambda c: queries.operation_id(c, operation))
        record = await self._store.read(id)
        if record is None:
            raise NoSuchItem(f"There is no operation {id}.")
        if record.revision != seen:
            raise decisions.stale(record)
        known = await self._database.read(definitions.load)
        return record, known[record.name].policy

    async def _commit(self, change: Change, signature: Signature) -> OperationView:
        if not await self._store.write(decisions.signed(change, signature)):
            raise decisions.stale(change.record)
        return (await self.show(change.record.id)).operation
