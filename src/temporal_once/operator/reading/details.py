"""Builds an `OperationDetail` from all that the store knows about an operation."""

import asyncio
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from temporal_once._rules.operations.callers import has_assumed_result
from temporal_once._rules.operations.missing_original import is_unrecorded
from temporal_once._rules.operations.proof import with_safe_times
from temporal_once._rules.operations.record import Definition, Record
from temporal_once._rules.operations.trust import is_suspect
from temporal_once._rules.states import APPLIED, State
from temporal_once._rules.text import is_storable
from temporal_once._store import taking_back
from temporal_once._store.operations import definitions
from temporal_once._store.queries import related, search
from temporal_once._store.queries.histories import History, history_of
from temporal_once._store.queries.operation_views import find_operation
from temporal_once._store.row_views import Entry, NoSuchItem, OperationView, Review
from temporal_once._store.store import SqlStore
from temporal_once.operator.reading import by_id, conclusions, doubts
from temporal_once.operator.reading.contents import Contents
from temporal_once.operator.views import OperationDetail

_BY_A_PERSON = ("resolved_applied", "imported", "corrected")
_STEPS_SHOWN = 20
_LARGEST_RESULT_WITH_IDS = 64 * 1024
# Text of these lengths may be a provider's id. Shorter text is taken for a code, such as "EUR".
_ID_LENGTHS = range(4, 256)


class Details:
    def __init__(self, store: SqlStore, contents: Contents) -> None:
        self._store, self._database, self._contents = store, store.database, contents

    async def one(self, operation: str, *, payloads: bool = False) -> OperationDetail:
        # The view, which carries the revision, is read before the history. Otherwise a person
        # could decide with a revision that includes a change which they were not shown.
        view = await self._database.read(find_operation, operation)
        for detail in await self.of([view], payloads=payloads):
            return await self.with_steps_beside(detail)
        raise NoSuchItem(f"There is no operation {view.id}.")

    async def with_steps_beside(self, detail: OperationDetail) -> OperationDetail:
        if not detail.operation.step_of:
            return detail
        wanted = search.Filter(beside=detail.operation.id)
        beside = await self._database.read(search.page, wanted, None, _STEPS_SHOWN)
        return detail.model_copy(update={"beside": beside})

    async def of(self, views: Sequence[OperationView], *, payloads: bool) -> list[OperationDetail]:
        """Build the detail of each operation, but skip any that was purged after it was listed."""
        records = await asyncio.gather(*(self._store.read(view.id) for view in views))
        declared = await self._database.read(definitions.load)
        status = await self._store.status()
        lost_commits = []
        if status.gap_is_open:
            lost_commits = await by_id.lost_commit_reviews(self._database, limit=1)
        covering = await self._database.read(related.covering_reviews, [view.id for view in views])
        found, shared = [], dict[int, Review]()
        for view, record in zip(views, records, strict=True):
            if record is None:
                continue
            definition = declared.get(view.name)
            undoes = definition.policy.undoes if definition else None
            ids = await self._ids_in(record)
            history = await self._database.read(history_of, view, undoes, ids, covering, shared)
            detail = await self._stored_facts(view, record, definition, history, payloads=payloads)
            if lost_commits and is_suspect(record, status.gap_ended_at or 0):
                detail.related_reviews.extend(lost_commits)
            said: dict[str, Any] = {"answer": conclusions.of_operation(detail)}
            if definition:
                safe = with_safe_times(record, definition.policy.lease, status)
                said["waits_for"] = doubts.explain(detail, safe, definition.policy, history.waiters)
            found.append(detail.model_copy(update=said))
        return found

    async def _stored_facts(
        self,
        view: OperationView,
        record: Record,
        definition: Definition | None,
        history: History,
        *,
        payloads: bool,
    ) -> OperationDetail:
        """Build the detail without its `answer` and `waits_for`, which are worked out from it."""
        timeline = []
        for row in history.journal:
            evidence = payloads and row.evidence and await self._contents.read(record, row.evidence)
            timeline.append(Entry.model_validate(row._asdict() | {"evidence": evidence or None}))
        # A result that was taken back does not count, since the provider may have given the next.
        applied = takewhile(lambda entry: entry.state in APPLIED, reversed(timeline))
        is_by_a_person = any(entry.event in _BY_A_PERSON for entry in applied)
        amendment = taking_back.standing(history.journal, taking_back.AMENDMENTS)
        has_result = record.state in (State.SUCCEEDED, State.UNDOING) and record.result is not None
        return OperationDetail(
            operation=view,
            timeline=timeline,
            reviews=history.reviews,
            has_query=bool(definition and definition.policy.has_query),
            undo=history.undo,
            original=history.original,
            subjects=history.subjects,
            related_reviews=history.related_reviews,
            is_correctable=(is_by_a_person or has_assumed_result(record.context)) and has_result,
            is_unrecorded=is_unrecorded(record),
            amendment=amendment.event if amendment else None,
            payloads=await self._contents.of(record) if payloads else {},
        )

    async def ids_in_results(self, ids: Sequence[str]) -> dict[str, list[str]]:
        records = await asyncio.gather(*map(self._store.read, ids))
        return {record.id: await self._ids_in(record) for record in records if record}

    async def effect_ids(self, ids: Sequence[str]) -> dict[str, str]:
        """Return each result's own id, which is its `id` field or else the result itself."""
        found = {}
        for record in filter(None, await asyncio.gather(*map(self._store.read, ids))):
            result = await self._small_result(record)
            if isinstance(id := result.get("id") if isinstance(result, dict) else result, str):
                found[record.id] = id
        return found

    async def _small_result(self, record: Record) -> Any:
        is_small = record.result_size <= _LARGEST_RESULT_WITH_IDS
        if not (record.result and record.state in APPLIED and is_small):
            return None
        return (await self._contents.read(record, record.result)).value

    async def _ids_in(self, record: Record) -> list[str]:
        """Return the texts in the result that could be the provider's id for the effect.

        A provider's notifications may use that id as their subject, which links them to the
        operation.
        """
        result = await self._small_result(record)
        values = result.values() if isinstance(result, dict) else [result]
        return [
            v for v in values if isinstance(v, str) and len(v) in _ID_LENGTHS and is_storable(v)
        ]
