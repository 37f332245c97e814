"""Reviews the effects that a run left standing when it was terminated or timed out.

The run answers for what it and its children sent or replayed, and likewise for the runs that it
carried on. A reset or a retry takes all of that over, and any other later run takes what it calls.
A later run that does not complete takes nothing, so a run is watched while such a run is open.
"""

from collections.abc import Collection, Mapping, Sequence

from temporalio.client import (
    WorkflowExecution,
    WorkflowExecutionStatus,
)

from temporal_once._guard.flagging import GivenUpKeys
from temporal_once._rules.duties import TaskKind
from temporal_once._rules.operations import abandonment, callers, rechecks
from temporal_once._rules.operations.abandonment import STANDING, Ending
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.record import Policy, Record
from temporal_once._rules.states import UNANSWERED
from temporal_once._store.db.database import Connection
from temporal_once._store.maintenance import closed_runs
from temporal_once._store.maintenance.closed_runs import RUNS_PER_PAGE, ClosedRun, Findings
from temporal_once._store.operations import definitions
from temporal_once._worker.executions import quoted
from temporal_once._worker.housekeeping.task import Site, Task, each
from temporal_once._worker.run_lineage import Descendant, Lineage, descendants
from temporal_once.inbox.relay import RPC_TIMEOUT

_LONGEST_PAUSE_IN_SWEEPS = 60
# Only this many of a workflow's newest runs are asked whether they have called an effect.
_LATER_RUNS = 10
_MOST_HISTORIES = 50
_SAME_MOMENT = 0.001  # Temporal's list and its description of a run round the time differently.
_TAKES_OVER = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.COMPLETED)


class AbandonedEffects(Task):
    kind = TaskKind.ABANDONED_EFFECTS
    deadline = patience = 120.0  # A run may have carried on thousands of others.

    def has_work(self, connection: Connection) -> bool:
        return closed_runs.any_due(connection, self.duty.namespace, self.duty.namespace_id)

    async def run(self) -> bool:
        site, place = self.site, (self.duty.namespace, self.duty.namespace_id)
        pauses = site.pauses(_LONGEST_PAUSE_IN_SWEEPS * self.every)
        runs = await site.database.write(closed_runs.take, *place, pauses)
        known = await site.database.read(definitions.load)
        policies = {name: definition.policy for name, definition in known.items()}

        async def look_at_workflow(id: str) -> None:
            # The newest run goes first, so that one review covers a chain of runs that timed out.
            for run in sorted(runs, key=lambda run: -run.closed_at):
                if run.workflow_id == id:
                    await _Look(site, run, policies).take()

        await each(look_at_workflow, {run.workflow_id for run in runs})
        return len(runs) == RUNS_PER_PAGE


class _Look:
    """One look at one closed run."""

    def __init__(self, site: Site, run: ClosedRun, policies: Mapping[str, Policy]) -> None:
        self._site, self._database, self._run, self._policies = site, site.database, run, policies
        self._lineage = Lineage(site.client, run.workflow_id)
        self._below: list[Descendant] | None = None

    async def take(self) -> None:
        run = self._run
        findings = run.read_findings()
        if not findings.is_complete:
            await self._find_effects(findings)
        records, ours = await self._records_of(findings.workflows), set(findings.effects)
        # An effect that its caller never heard of has a review of its own.
        effects = [record for record in records if record.id in ours and not record.uncollected]
        standing = [record for record in effects if record.state in STANDING]
        is_watched = not findings.is_complete or any(r.state in UNANSWERED for r in effects)
        is_watched |= bool(standing) and await self._review(standing, records, findings)
        if is_watched:
            findings.effects = [record.id for record in effects]
            if run.findings is None or findings != run.read_findings():
                await self._database.write(closed_runs.keep_findings, run.run_id, findings)
        else:
            await self._database.write(closed_runs.finish, run.run_id)

    async def _records_of(self, workflow_ids: Collection[str]) -> list[Record]:
        records = await self._site.records_of(self._site.client.namespace, workflow_ids)
        return sorted(records, key=lambda record: record.created_at)

    async def _descendants(self) -> list[Descendant]:
        """Return the descendants of every run of the workflow."""
        if self._below is None:
            id = self._run.workflow_id
            self._below = (await descendants(self._site.client, [id]))[id]
        return self._below

    async def _find_effects(self, findings: Findings) -> None:
        """Work out which effects the run answers for."""
        if (run := await self._lineage.describe(self._run.run_id)) is None:
            findings.is_complete = True
            return
        below = await self._descendants()
        normal = await self._database.read(definitions.normal_endings, run.namespace)
        pending = [left.activity_type.name for left in run.raw_description.pending_activities]
        ending = Ending(self._run.closed_at, run.workflow_type in normal, frozenset(pending))
        # A child that is still open may yet undo its effects, so it counts only once it has closed.
        still_open = {child.workflow_id for child in below if child.is_open}
        family = {run.id} | {child.workflow_id for child in below} - still_open
        at_stake = abandonment.at_stake(await self._records_of(family), self._policies, ending)
        ancestors: dict[str | None, str] = {child.run_id: child.ancestor_run_id for child in below}
        senders = {r.id: ancestors.get(sender := callers.sending_run(r), sender) for r in at_stake}
        awaited = {child.ancestor_run_id for child in below if child.is_open}
        others = await self._other_senders({*senders.values(), *awaited})
        replayed = await self._called_in_line(
            self._run.run_id, [r for r in at_stake if senders[r.id] in others]
        )
        ours = [r for r in at_stake if senders[r.id] not in others or r.id in replayed]
        findings.effects = [record.id for record in ours]
        findings.workflows = sorted({run.id} | {record.workflow_id or run.id for record in ours})
        findings.has_timed_out = run.status is WorkflowExecutionStatus.TIMED_OUT
        findings.is_complete, findings.is_normal = not awaited - others, ending.is_normal

    async def _other_senders(self, senders: Collection[str | None]) -> set[str]:
        """Return those of these runs whose business the closed run does not carry on."""
        others, furthest = {id for id in senders if id} - {self._run.run_id}, self._run.run_id
        if others:
            async for furthest in self._lineage.forebears(self._run.run_id):
                others.discard(furthest)
                if not others:
                    break
        if others and await self._lineage.describe(furthest) is None:
            # The line goes back further than Temporal remembers, so it may hold any forgotten run.
            return {id for id in others if await self._lineage.describe(id)}
        return others

    async def _called_in_line(
        self, run_id: str, records: Sequence[Record], *, with_result: bool = False
    ) -> set[str]:
        """Return the ids of those that the run has called, or a run that it carries on."""
        left, forebears = {record.id: record for record in records}, self._lineage.forebears(run_id)
        for _ in range(_MOST_HISTORIES):
            for id in await self._called_by(run_id, list(left.values()), with_result=with_result):
                del left[id]
            if not (left and (run_id := await anext(forebears, ""))):
                break
        else:
            # The line is too long to read in one look. Any of its runs may have called the rest,
            # but none is known to have had their results.
            left = left if with_result else {}
        return {record.id for record in records} - left.keys()

    async def _called_by(
        self, run_id: str, records: Sequence[Record], *, with_result: bool = False
    ) -> set[str]:
        """Return the ids of those of these operations that the run or its children have called."""
        if not records:
            return set()
        activities = {Origin.of(record).activity_type or record.name for record in records}
        histories, keys = self._site.server.histories, GivenUpKeys(self._site.guard.runtime)
        callers_below = [
            (child.workflow_id, child.run_id)
            for child in await self._descendants()
            if child.ancestor_run_id == run_id
        ]
        called = set()
        for caller in [(self._run.workflow_id, run_id), *callers_below]:
            for call in await histories.calls_of(*caller, activities, with_result=with_result):
                called.add(await keys.operation_of(call))
        return {record.id for record in records if record.id in called}

    async def _review(
        self, standing: Sequence[Record], records: Sequence[Record], findings: Findings
    ) -> bool:
        """Open or close the run's review as later runs require. Return whether to look again."""
        takers = await self._takers(standing, findings)
        ids = [record.id for record in records]
        reviews = await self._database.read(closed_runs.reviews_of, ids)
        # A review that a person closed before this run did is about an earlier run.
        reviews = [r for r in reviews if r.is_open or r.opened_at >= self._run.closed_at]
        seen = {id for review in reviews for id in review.effects or ids}
        if unseen := [r for r in standing if r.id not in takers and r.id not in seen]:
            summary = abandonment.summary(
                unseen, self._run.workflow_id, has_timed_out=findings.has_timed_out
            )
            policy = self._policies[unseen[-1].name]
            await self._database.write(closed_runs.open_review, unseen, policy, summary, self._run)
            return True
        by_id = {record.id: record for record in records}
        is_watched = WorkflowExecutionStatus.RUNNING in takers.values()
        for review in reviews:
            covered = set(review.effects or (record.id for record in standing))
            if not review.is_open or not any(record.id in covered for record in standing):
                continue
            is_watched = True
            if all(
                takers.get(id) is WorkflowExecutionStatus.COMPLETED
                for id in covered
                if id in by_id and by_id[id].state in STANDING
            ):
                record = by_id[review.operation]
                await self._site.guard.runtime.store.write(
                    rechecks.seen_to(record, self._policies[record.name])
                )
        return is_watched

    async def _takers(
        self, standing: Sequence[Record], findings: Findings
    ) -> dict[str, WorkflowExecutionStatus]:
        """Return the status of the later run that has taken each effect over, where one has."""
        known = await self._lineage.describe(findings.heir)
        if heir := await self._lineage.last_heir(known) if known else None:
            findings.heir = heir.run_id
            if heir.status in _TAKES_OVER:
                return dict.fromkeys((record.id for record in standing), heir.status)
            if heir.close_time and heir.close_time.timestamp() > self._closed_lately_since:
                # The heir may be reset in turn, or be about to get a review that covers both runs.
                return dict.fromkeys((r.id for r in standing), WorkflowExecutionStatus.RUNNING)
        takers: dict[str, WorkflowExecutionStatus] = {}
        if findings.is_normal:
            # Only unheard effects count then, and a retry or an earlier run may have heard them.
            heard = await self._called_in_line(findings.heir, standing, with_result=True)
            takers = dict.fromkeys(heard, WorkflowExecutionStatus.COMPLETED)
        for later in await self._later_runs(findings.heir):
            left = [
                r for r in standing if takers.get(r.id) is not WorkflowExecutionStatus.COMPLETED
            ]
            if called := await self._called_by(later.run_id, left):
                described = await self._lineage.describe(later.run_id)
                last = await self._lineage.last_heir(described) if described else None
                if last and last.status in _TAKES_OVER:
                    takers |= dict.fromkeys(called, last.status)
        return takers

    @property
    def _closed_lately_since(self) -> float:
        """An heir that closed after this time is still treated as open. The run itself never is."""
        site = self._site
        now = site.guard.runtime.restore_detector.now()
        return max(now - site.grace - 2 * site.every, self._run.closed_at + _SAME_MOMENT)

    async def _later_runs(self, heir: str) -> list[WorkflowExecution]:
        latest = await self._lineage.describe()
        if latest is None or latest.run_id in (heir, self._run.run_id):
            return []
        query, client = f"WorkflowId = {quoted(self._run.workflow_id)}", self._site.client
        listed = client.list_workflows(query, limit=_LATER_RUNS, rpc_timeout=RPC_TIMEOUT)
        others = [
            run
            async for run in listed
            if run.run_id not in (latest.run_id, self._run.run_id)
            and (run.close_time is None or run.close_time.timestamp() > self._run.closed_at)
        ]
        return [latest, *others]
