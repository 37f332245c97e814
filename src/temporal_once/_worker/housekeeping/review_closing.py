"""Closes the reviews whose cause has gone, and judges whether an effect's caller has left."""

from datetime import UTC, datetime

from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus

from temporal_once._rules.duties import TaskKind
from temporal_once._rules.operations import callers, rechecks
from temporal_once._rules.operations.abandonment import STANDING
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.rechecks import CallerStatus
from temporal_once._rules.operations.record import Policy, Record
from temporal_once._rules.review_kinds import LEFT_BEHIND, ReviewKind
from temporal_once._rules.states import State
from temporal_once._store.audit import progress
from temporal_once._store.db.database import Connection
from temporal_once._store.maintenance import closed_runs, due_records
from temporal_once._store.maintenance.due_records import UnderReview
from temporal_once._store.operations import definitions, held_calls
from temporal_once._worker import executions
from temporal_once._worker.executions import NotClosed
from temporal_once._worker.housekeeping.task import Site, Task, each
from temporal_once._worker.run_lineage import Lineage

_MAY_CLOSE = (*LEFT_BEHIND, ReviewKind.OVERTAKEN, ReviewKind.LOST_COMMITS)


class ReviewClosing(Task):
    kind = TaskKind.REVIEW_CLOSING
    deadline = patience = 60.0

    def has_work(self, connection: Connection) -> bool:
        return due_records.any_under_review(connection, _MAY_CLOSE)

    async def run(self) -> bool:
        database = self.site.database
        for review in await database.read(held_calls.emptied):
            await database.write(held_calls.close_emptied, review)
        if self.site.guard.runtime.restore_detector.status.gap_is_open:
            # A person may have closed the last break of an audit that covers the lost time.
            await database.write(progress.close_covered_gap)
        policies = {name: d.policy for name, d in (await database.read(definitions.load)).items()}

        async def close_if_seen_to(review: UnderReview) -> None:
            kind, record = review
            if kind is ReviewKind.UNCOLLECTED:
                is_seen_to = await _has_completed_heir(self.site, record)
            else:
                is_seen_to = await self._is_no_longer_abandoned(record, policies)
            if is_seen_to:
                await self.site.guard.runtime.store.write(
                    rechecks.seen_to(record, policies[record.name])
                )

        namespace = self.site.client.namespace
        await each(
            close_if_seen_to, await database.read(due_records.under_review, namespace, LEFT_BEHIND)
        )
        return False

    async def _is_no_longer_abandoned(self, record: Record, policies: dict[str, Policy]) -> bool:
        """Whether the effects are undone, of the `abandoned` review that points at this record.

        That a later run has taken them over is for `AbandonedEffects` to notice.
        """
        database, workflow_id = self.site.database, record.workflow_id or ""
        reviews = await database.read(closed_runs.reviews_of, [record.id])
        if ids := [id for review in reviews if review.is_open for id in review.effects or ()]:
            async for page in self.site.in_pages(ids):
                if any(effect.state in STANDING for effect in page):
                    return False
            return True
        # Format 2 opened the review, so it lists no effects, and its run is not being watched.
        found = await self.site.records_of(record.namespace, [workflow_id])
        undoable = {policy.undoes for policy in policies.values()}
        return await _has_completed_heir(self.site, record) or not any(
            effect.state is State.SUCCEEDED and (effect.name in undoable or effect.id == record.id)
            for effect in found
        )


async def status_of_caller(site: Site, policy: Policy, record: Record) -> CallerStatus:
    """Say what became of the caller that was never told of this record's effect."""
    closed_at: datetime | NotClosed = NotClosed.NOT_FOUND
    last = None
    if record.workflow_id:
        last = await _last_run_of_sender(site, record)
        closed_at = (last.close_time or NotClosed.OPEN) if last else closed_at
    elif (caller := Origin.of(record).caller()).activity_id:
        closed_at = await executions.closed_at(site.client, caller)
    untold_for = record.read_at - record.updated_at
    if closed_at is NotClosed.NOT_FOUND:
        # The caller may be running on another cluster, in a namespace of the same name. If so, it
        # collects the effect long before this.
        return CallerStatus.LEFT if untold_for >= policy.review_after else CallerStatus.MAY_COLLECT
    if closed_at is NotClosed.OPEN or (datetime.now(UTC) - closed_at).total_seconds() < site.grace:
        return CallerStatus.MAY_COLLECT
    status = site.guard.runtime.restore_detector.status
    # Lost commits may have held the note that the sender's run was told. Their review covers it.
    may_know = status.gap_is_open and record.created_at < (status.gap_ended_at or 0)
    if last and _ended_in_good_order(record, last, may_know=may_know):
        return CallerStatus.COMPLETED
    # A new run under the same id may be waiting for this very outcome, and needs a moment to wake.
    return CallerStatus.LEFT if untold_for >= site.every else CallerStatus.MAY_COLLECT


async def _last_run_of_sender(site: Site, record: Record) -> WorkflowExecutionDescription | None:
    """Return the last run that carries on the business of the run which sent the record."""
    lineage = Lineage(site.client, record.workflow_id or "")
    # The latest run stands in for one that Temporal has forgotten, or that format 1 did not record.
    sender = await lineage.describe(callers.sending_run(record))
    return await lineage.last_heir(sender) if sender else await lineage.describe()


async def _has_completed_heir(site: Site, record: Record) -> bool:
    last = await _last_run_of_sender(site, record) if record.workflow_id else None
    return last is not None and _ended_in_good_order(record, last)


def _ended_in_good_order(
    record: Record, last: WorkflowExecutionDescription, *, may_know: bool = False
) -> bool:
    """Whether a run that can know of the effect has completed. Its sender never heard of it."""
    if last.status is not WorkflowExecutionStatus.COMPLETED or callers.was_passed_over(record):
        return False
    sends = callers.Callers.of(record).sends
    return may_know or bool(sends and last.run_id not in map(callers.run_of, sends))
