"""Reads facts about a workflow's activities from Temporal, which the workflow cannot pass on."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace
from temporalio import activity
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from temporal_once._guard.runtime import RunSoFar, Scheduled
from temporal_once._protocol import (
    FLAG_ACTIVITY,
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
        """Find a call that was cancelled before it was scheduled, by the flag that reports it."""
        for event in events:
            if event.activity_task_scheduled_event_attributes.activity_type.name != FLAG_ACTIVITY:
                continue
            flag = await self._call_in(event, events[0], call.workflow_id)
            converter = self._client().data_converter.with_context(flag.origin.context())
            report = converter.payload_converter.from_payload(flag.arguments[0].payload)
            [reported] = GivenUp.from_json(report).calls
            is_the_call = reported._replace(doubt_number=call.doubt_number) == call
            if is_the_call and REPORTED_ARGUMENTS in report:
                arguments = [RawValue(each) for each in unpack(report[REPORTED_ARGUMENTS])]
                origin = replace(
                    flag.origin,
                    activity_id=call.activity_id,
                    activity_type=call.activity,
                    activity_task_queue=call.task_queue,
                )
                return Scheduled(origin, arguments, flag.age)
        return None

    async def run_so_far(self, workflow_id: str, run_id: str, activity: str) -> RunSoFar | None:
        """Return a run's age, its root workflow, and its calls of `activity` that gave a result."""
        if not (events := await self._events(workflow_id, run_id)):
            return None
        completed = {e.activity_task_completed_event_attributes.scheduled_event_id for e in events}
        returned = [
            await self._call_in(event, events[0], workflow_id)
            for event in events
            if event.event_id in completed
            and event.activity_task_scheduled_event_attributes.activity_type.name == activity
        ]
        root = events[0].workflow_execution_started_event_attributes.root_workflow_execution
        return RunSoFar(_age_of(events[0]), returned, root.workflow_id)

    async def calls_of(
        self, workflow_id: str, run_id: str, activities: Collection[str]
    ) -> list[Scheduled]:
        """Return the run's calls of these activities, whatever became of them.

        Local activities are missing, because a history does not hold their arguments.
        """
        events = await self._events(workflow_id, run_id)
        return [
            await self._call_in(event, events[0], workflow_id)
            for event in events
            if event.activity_task_scheduled_event_attributes.activity_type.name in activities
        ]

    async def attempt_at(self, info: activity.Info, started_event_id: int) -> int | None:
        """Return the attempt number in an `ActivityTaskStarted` event of the calling run."""
        find = partial(_event, id=started_event_id)
        event = find(await self._events(info.workflow_id or "", info.workflow_run_id, find))
        return event.activity_task_started_event_attributes.attempt if event else None

    async def _call_in(
        self, event: HistoryEvent, first: HistoryEvent, workflow_id: str
    ) -> Scheduled:
        client, call = self._client(), event.activity_task_scheduled_event_attributes
        origin = Origin(
            client.namespace,
            call.activity_id,
            call.activity_type.name,
            call.task_queue.name,
            workflow_id,
            first.workflow_execution_started_event_attributes.workflow_type.name,
        )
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
