"""Offers and makes the decisions that close a review of an operation, or of the whole store."""

import asyncio

from temporal_once._rules.operations import decisions, flags
from temporal_once._rules.operations.record import Change, Record
from temporal_once._rules.operations.sending import Outcome
from temporal_once._rules.review_groups import APPLIED, NOT_APPLIED, Option
from temporal_once._rules.review_kinds import ReviewKind, Signature
from temporal_once._rules.states import State
from temporal_once._store.audit import findings
from temporal_once._store.db.database import Connection
from temporal_once._store.db.expressions import among
from temporal_once._store.operations import held_calls, integrity
from temporal_once._store.queries import member_views, statistics
from temporal_once._store.queries.operation_views import list_operations
from temporal_once._store.reviews import lifecycle, workflow_reviews
from temporal_once._store.row_views import Entry, OperationView, Review
from temporal_once._store.schema.tables import operations
from temporal_once._store.store import SqlStore
from temporal_once.errors import DecisionRefused
from temporal_once.operator.deciding import preconditions
from temporal_once.operator.deciding.decision_rows import DecisionRow
from temporal_once.operator.deciding.results import Results
from temporal_once.operator.reading import by_id
from temporal_once.operator.reading.details import Details
from temporal_once.operator.views import AbandonedRun, Covered, Preview, ReviewDetail

MEMBERS_PAGE = 50
_IF_CLOSED_BY_AN_UNDO = {
    (APPLIED, State.UNDOING): "Its undo has been called, and goes on to reverse it.",
    (NOT_APPLIED, State.VOIDED): "Its undo has been called, and raises NothingToUndo.",
}


class OperationReviews:
    def __init__(self, store: SqlStore, details: Details, results: Results) -> None:
        self._store, self._database = store, store.database
        self._details, self._results = details, results

    async def review_detail(self, review: Review, history: list[Entry], after: int) -> ReviewDetail:
        """Add the evidence to a review, and say which decisions would be accepted now."""
        if review.operation is None or review.lacks_record:
            is_lost = review.is_of_the_store and not review.closed_at
            audits = await self._database.read(statistics.audits) if review.is_of_the_store else []
            return ReviewDetail(
                review=review,
                history=history,
                refusals=dict.fromkeys(review.options),
                audits=audits,
                lost_commits=await self._database.read(statistics.lost_commits)
                if is_lost
                else None,
            )
        detail = await self._details.one(review.operation, payloads=True)
        abandoned = []
        if review.kind is ReviewKind.ABANDONED:
            abandoned = await self._database.read(_abandoned_runs, history)
        if review.closed_at:
            return ReviewDetail(
                review=review, history=history, operation=detail, abandoned=abandoned
            )
        offered = review.options
        if review.kind.handling.one_per_workflow:
            return ReviewDetail(
                review=review,
                history=history,
                operation=detail,
                refusals=dict.fromkeys(offered),
                covers=await self._covered(review),
            )
        record = await by_id.record(self._store, review.operation)
        refusals = {name: await self._refusal(record, review, o) for name, o in offered.items()}
        returns, page = await self._results.type_of(record.name), []
        if review.is_shared:
            page = await self._database.read(
                member_views.waiting, review.id, after, MEMBERS_PAGE + 1
            )
        return ReviewDetail(
            review=review,
            history=history,
            operation=detail,
            refusals=refusals,
            abandoned=abandoned,
            covers=[Covered(operation=each) for each in page[:MEMBERS_PAGE]],
            covers_after=page[MEMBERS_PAGE - 1].serial if len(page) > MEMBERS_PAGE else None,
            needs_result=APPLIED.decision in offered and not returns.is_nothing,
            result_fields=await self._results.fields(record.name),
            result_shape=await self._results.pattern(record.name),
        )

    async def decide(
        self,
        review: Review,
        option: Option,
        row: DecisionRow,
        signature: Signature,
        *,
        dry_run: bool,
    ) -> Preview:
        if review.operation is None or review.lacks_record:
            preconditions.require_review_as_seen(review, row.seen)
            if not dry_run:
                await self._close_without_record(review, option, signature)
            return Preview.of(option, closes=[review.id])
        record = await by_id.record(self._store, review.operation)
        preconditions.require_record_as_seen(record, row.seen, review.revision)
        # The decision is tried without its result first. Otherwise a person would be asked to
        # mend the result of a decision that the operation's state rules out anyway.
        change, given = await self._change(record, review, option), row.given
        if option == APPLIED:
            if row.result_cell is not None:
                given = {"result": (await self._results.norms(record)).of_cell(row.result_cell)}
            result = given.get("result", row.result)
            outcome = await self._results.checked(record, result, any_shape=row.confirm)
            change = await self._change(record, review, option, outcome)
        opened = await self._database.read(
            lifecycle.list_reviews, include_closed=False, operation=record.id
        )
        if not dry_run:
            await preconditions.commit(self._store, change, signature)
        state = change.record.state
        return Preview.of(
            option,
            state=state,
            follows=_IF_CLOSED_BY_AN_UNDO.get((option, state), option.follows),
            closes=[
                each.id for each in opened if each.kind in change.closes and each.unsettled < 2
            ],
            operations=[record.id],
            given=given,
        )

    async def _covered(self, review: Review) -> list[Covered]:
        """List the operations that a review of a whole workflow still asks about."""
        read = self._database.read
        if review.kind is ReviewKind.OVERTAKEN:
            records = await read(held_calls.undecided, review.id)
        else:
            ids = await read(workflow_reviews.covered, review.id)
            records = list(filter(None, await asyncio.gather(*map(self._store.read, ids))))
        views = await read(_views_by_id, [record.id for record in records])
        return [
            Covered(operation=views[record.id], followed_by=flags.flag_of(record).followed)
            for record in records
            if record.id in views
        ]

    async def _refusal(self, record: Record, review: Review, option: Option) -> str | None:
        """Try a decision without writing it, and return why it would be refused, or None."""
        try:
            await self._change(record, review, option)
            if option == APPLIED:
                await self._results.require_codec(record)
        except DecisionRefused as refusal:
            # The reason is shown beside the operation, so it need not repeat the operation's id.
            return str(refusal).replace(f" {record.id}", "")
        return None

    async def _change(
        self, record: Record, review: Review, option: Option, outcome: Outcome | None = None
    ) -> Change:
        """Ask the rules what a decision does to the record. The rules raise if they forbid it."""
        policy = await preconditions.declared_policy(self._database, record)
        status = await self._store.status()
        return decisions.decided(record, policy, review.kind, option, status, outcome)

    async def _close_without_record(
        self, review: Review, option: Option, signature: Signature
    ) -> None:
        """Close a review that has no record to change.

        Such a review is about commits that the store lost, or about a reference that an audit
        found in the provider's books and not in the store.
        """
        write, seen = self._database.write, review.revision
        if review.lacks_record:
            await write(findings.acknowledge, review.id, option.resolution, seen, signature)
        elif not await write(integrity.close_gap, seen, option.resolution, signature):
            raise preconditions.stale_review(review)


def _views_by_id(connection: Connection, ids: list[str]) -> dict[str, OperationView]:
    stored = list_operations(connection, among(connection, operations.c.id, ids))
    return {view.id: view for view in stored}


def _abandoned_runs(connection: Connection, history: list[Entry]) -> list[AbandonedRun]:
    runs = []
    for detail in (step.detail for step in history if step.detail and "operations" in step.detail):
        ids = detail["operations"]
        by_id = _views_by_id(connection, ids)
        found, purged = (
            [by_id[id] for id in ids if id in by_id],
            [id for id in ids if id not in by_id],
        )
        run = {name: detail[name] for name in ("workflow_id", "run_id")}
        runs.append(AbandonedRun(**run, operations=found, purged=purged))
    return runs
