"""Reads facts about a workflow's activities from Temporal, which the workflow cannot pass on."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from temporalio import activity
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import SerializationContext, WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode

from temporal_once._guard.runtime import RunSoFar, Scheduled
from temporal_once._protocol import (
    FLAG_ACTIVITY,
    GIVEN_UP_SIGNAL,
    HEADER,
    REPORTED_ARGUMENTS,
    CallHeader,
    GivenUp,
    GivenUpCall,
    unpack,
)
from temporal_once._rules.operations.origin import Origin
from temporal_once.inbox.relay import RPC_TIMEOUT

_KEEP_SNAPSHOTS_FOR = 10.0


@dataclass
class _Snapshot:
    """One run's history, as fetched by a request that began at `began_at` on the loop's clock."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began_at: float = -math.inf
    events: Sequence[HistoryEvent] = ()


class StartedAttempt(NamedTuple):
    number: int
    has_header: bool  # Its activity was scheduled with a `CallHeader`.


class Histories:
    """Looks things up in workflow histories, and keeps each fetched history for a few seconds."""

    def __init__(self, client: Callable[[], Client]) -> None:
        self._client = client
        self._snapshots: dict[tuple[str, str | None], _Snapshot] = {}

    async def scheduled(self, call: GivenUpCall) -> Scheduled | None:
        """Find a given-up call's arguments in its workflow's history, or return None."""

        def find(events: Sequence[HistoryEvent]) -> HistoryEvent | None:
            if call.scheduled_event_id:
                return _event(events, call.scheduled_event_id)
            for event in reversed(events):
                found = event.activity_task_scheduled_event_attributes
                if (found.activity_id, found.activity_type.name) == (
                    call.activity_id,
                    call.activity,
                ):
                    return event
            return None

        events = await self._events(call.workflow_id, call.run_id, find)
        if event := find(events):
            return await self._call_in(event, events[0], call.workflow_id)
        return await self._withdrawn(call, events)

    async def _withdrawn(
        self, call: GivenUpCall, events: Sequence[HistoryEvent]
    ) -> Scheduled | None:
        """Find a call that was cancelled before it was scheduled, by the run's report of it."""
        for event in events:
            report = await self._report_in(event, events[0], call.workflow_id)
            if REPORTED_ARGUMENTS not in report:
                continue
            [reported] = GivenUp.from_json(report).calls
            if reported._replace(doubt_number=call.doubt_number) == call:
                place = call.activity_id, call.activity, call.task_queue, call.workflow_id
                arguments = [RawValue(each) for each in unpack(report[REPORTED_ARGUMENTS])]
                return Scheduled(self._origin(events[0], *place), arguments, _age_of(event))
        return None

    async def _report_in(
        self, event: HistoryEvent, first: HistoryEvent, workflow_id: str
    ) -> dict[str, Any]:
        """Decode the event's report of a given-up call, to a worker or a parent, if it has one."""
        call = event.activity_task_scheduled_event_attributes
        signal = event.signal_external_workflow_execution_initiated_event_attributes
        client = self._client()
        context: SerializationContext
        if call.activity_type.name == FLAG_ACTIVITY:
            place = call.activity_id, FLAG_ACTIVITY, call.task_queue.name, workflow_id
            context, payload = self._origin(first, *place).context(), call.input.payloads[0]
        elif signal.signal_name == GIVEN_UP_SIGNAL:
            parent, payload = signal.workflow_execution.workflow_id, signal.input.payloads[0]
            context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=parent)
        else:
            return {}
        [report] = await client.data_converter.with_context(context).decode([payload])
        return dict(report)

    def _origin(
        self, first: HistoryEvent, activity_id: str, name: str, task_queue: str, workflow_id: str
    ) -> Origin:
        kind = first.workflow_execution_started_event_attributes.workflow_type.name
        return Origin(self._client().namespace, activity_id, name, task_queue, workflow_id, kind)

    async def run_so_far(self, workflow_id: str, run_id: str, activity: str) -> RunSoFar | None:
        """Return a run's age, its root workflow, and its calls of `activity` that gave a result."""
        if not (events := await self._events(workflow_id, run_id)):
            return None
        returned = await self._calls_in(events, workflow_id, [activity], with_result=True)
        root = events[0].workflow_execution_started_event_attributes.root_workflow_execution
        return RunSoFar(_age_of(events[0]), returned, root.workflow_id)

    async def calls_of(
        self,
        workflow_id: str,
        run_id: str,
        activities: Collection[str],
        *,
        with_result: bool = False,
    ) -> list[Scheduled]:
        """Return the run's calls of these activities, or only those that gave a result.

        Local activities are missing, because a history does not hold their arguments.
        """
        events = await self._events(workflow_id, run_id)
        return await self._calls_in(events, workflow_id, activities, with_result=with_result)

    async def _calls_in(
        self,
        events: Sequence[HistoryEvent],
        workflow_id: str,
        activities: Collection[str],
        *,
        with_result: bool,
    ) -> list[Scheduled]:
        completed = {e.activity_task_completed_event_attributes.scheduled_event_id for e in events}
        return [
            await self._call_in(event, events[0], workflow_id)
            for event in events
            if event.activity_task_scheduled_event_attributes.activity_type.name in activities
            and (event.event_id in completed or not with_result)
        ]

    async def attempt_at(self, info: activity.Info, started_event_id: int) -> StartedAttempt | None:
        """Return the attempt of an `ActivityTaskStarted` event of the calling run."""
        find = partial(_event, id=started_event_id)
        events = await self._events(info.workflow_id or "", info.workflow_run_id, find)
        if (event := find(events)) is None:
            return None
        started = event.activity_task_started_event_attributes
        scheduled = events[started.scheduled_event_id - 1].activity_task_scheduled_event_attributes
        return StartedAttempt(started.attempt, HEADER in scheduled.header.fields)

    async def _call_in(
        self, event: HistoryEvent, first: HistoryEvent, workflow_id: str
    ) -> Scheduled:
        client, call = self._client(), event.activity_task_scheduled_event_attributes
        place = call.activity_id, call.activity_type.name, call.task_queue.name, workflow_id
        origin = self._origin(first, *place)
        converter = client.data_converter.with_context(origin.context())
        payloads = call.input.payloads
        arguments = await converter.decode(payloads, [RawValue] * len(payloads))
        return Scheduled(origin, arguments, _age_of(event))

    async def _events(
        self,
        workflow_id: str,
        run_id: str | None,
        has_enough: Callable[[Sequence[HistoryEvent]], object] = lambda events: False,
    ) -> Sequence[HistoryEvent]:
        """Return the run's history, which is empty once Temporal has forgotten the run.

        Hundreds of one workflow's activities may ask at once, so they share a snapshot. A caller
        uses the snapshot if `has_enough` accepts it, or if it was fetched after the caller asked.
        """
        loop, run = asyncio.get_running_loop(), (workflow_id, run_id)
        asked_at = loop.time()
        if (shared := self._snapshots.get(run)) is None:
            shared = self._snapshots[run] = _Snapshot()
            loop.call_later(_KEEP_SNAPSHOTS_FOR, self._snapshots.pop, run)
        async with shared.lock:
            if shared.began_at < asked_at and not has_enough(shared.events):
                began_at = loop.time()
                shared.events, shared.began_at = await self._read(*run), began_at
        return shared.events

    async def _read(self, workflow_id: str, run_id: str | None) -> Sequence[HistoryEvent]:
        run = self._client().get_workflow_handle(workflow_id, run_id=run_id)
        try:
            return (await run.fetch_history(rpc_timeout=RPC_TIMEOUT)).events
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return []

    async def is_stopped(self, info: activity.Info, header: CallHeader) -> bool:
        """Whether an operator has paused the current activity, or lowered its limit to stop it.

        Neither action writes to the history, so this describes the workflow instead. If Temporal
        does not answer, the activity is assumed not to be stopped.
        """
        run = self._client().get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        with suppress(RPCError):
            description = await run.describe(rpc_timeout=RPC_TIMEOUT)
            for pending in description.raw_description.pending_activities:
                if pending.activity_id == info.activity_id:
                    limit = pending.maximum_attempts
                    is_lowered = limit != header.max_attempts and 0 < limit <= pending.attempt
                    return pending.paused or is_lowered
        return False


def _event(events: Sequence[HistoryEvent], id: int) -> HistoryEvent | None:
    return events[id - 1] if id <= len(events) else None


def _age_of(event: HistoryEvent) -> float:
    return time.time() - event.event_time.ToMilliseconds() / 1000
