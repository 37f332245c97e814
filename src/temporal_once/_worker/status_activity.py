"""The activity through which a workflow runs an operation's status query."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from inspect import Parameter, Signature
from typing import Any

from msgspec.structs import replace
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationErrorCategory

from temporal_once._guard.attempt import Attempt
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.guard import Guard, RecordMissing
from temporal_once._guard.payloads import Replay
from temporal_once._guard.status_queries.reconcile import ReconcileResult
from temporal_once._guard.steps.call_steps import CallSteps
from temporal_once._protocol import NO_OPERATION, StatusRequest, StatusResponse, status_activity
from temporal_once._rules.operations import proof, step_calls
from temporal_once._rules.operations.record import Record
from temporal_once._rules.operations.step_calls import CallStatus
from temporal_once._store.store import SqlStore
from temporal_once._worker.activity_interceptor import (
    call_id,
    encode_progress,
    origin_of,
    received,
    status_errors,
    with_failure_metadata,
)
from temporal_once._worker.workflow_history import Histories
from temporal_once.errors import CallError, OutcomeUnknown

# This response names no record and sets no delay, so the workflow asks again at once, and this time
# includes the call's arguments.
_ASK_WITH_THE_REQUEST = StatusResponse("wait")
_SHORTEST_RETRY_DELAY = 0.01
_LONGEST_PAUSE_WHEN_HELD = 30.0


class _Status(ABC):
    """Answers the status requests for one activity."""

    def __init__(self, guard: Guard, store: SqlStore, histories: Histories) -> None:
        self._guard, self._store, self._histories = guard, store, histories

    @abstractmethod
    async def answer(
        self, request: StatusRequest, args: Sequence[RawValue]
    ) -> StatusResponse | RawValue:
        """Return the call's result if it has one, or else what the workflow should do next."""

    async def _was_stopped(self, request: StatusRequest, info: activity.Info) -> bool:
        """Whether the attempts ran out early, because an operator had lowered their limit."""
        if not request.started_event_id or request.max_attempts == 1:
            return False
        last = await self._histories.attempt_at(info, request.started_event_id)
        # Release 0.1.0 gave each send of `execute` a single attempt, and no header.
        if last is None or (request.voids and not last.has_header):
            return False
        return last.number < (request.max_attempts or math.inf)

    async def _wait(
        self,
        request: StatusRequest,
        record: Record,
        pause: float,
        info: activity.Info,
        *,
        is_held: bool = False,
    ) -> StatusResponse:
        """Tell the workflow how long to wait, and have it woken if the record settles sooner.

        If the request has `hold`, this raises a retryable error instead, so that Temporal's retries
        do the waiting and the workflow's history does not grow.
        """
        if info.workflow_id and not await self._store.watch(
            record, info.namespace, info.workflow_id
        ):
            # The record has just changed, so no wake-up was registered. Ask again soon.
            pause = min(pause, proof.SHORTEST_PAUSE)
        if request.hold:
            raise CallError(
                f"{record.name} {record.id} is {record.state}. "
                + ("It is held back." if is_held else "Its status query will run again."),
                type=OutcomeUnknown.__name__,
                next_retry_delay=timedelta(seconds=max(pause, _SHORTEST_RETRY_DELAY)),
                category=ApplicationErrorCategory.BENIGN,
            )
        # A local activity waits on the workflow's timers. Retrying it would keep the workflow task
        # open, and would add events to the history anyway.
        return StatusResponse("wait" if info.is_local else "hold", record.id, pause)


class _StepsStatus(_Status):
    """An activity with steps has no result but its body's, so the answer is never a result."""

    def __init__(self, guard: Guard, store: SqlStore, histories: Histories, name: str) -> None:
        super().__init__(guard, store, histories)
        self._name = name

    async def answer(self, request: StatusRequest, args: Sequence[RawValue]) -> StatusResponse:
        info, runtime = activity.info(), self._guard.runtime
        await self._guard.catch_up(origin_of(info))
        call = call_id(info, request.call)
        stored, steps = (
            await runtime.store.read_call(call),
            CallSteps(runtime, info.workflow_id, call),
        )
        may_send = request.may_send
        if request.max_sends:
            may_send = step_calls.counted(stored, request.attempts) < request.max_sends
        if stored.status is CallStatus.ENDED or await self._was_stopped(request, info):
            may_send = False
        # A probe asks only whether some worker has this activity. It must not end the call.
        if request.operation == NO_OPERATION:
            return _ASK_WITH_THE_REQUEST._replace(has_steps=True)
        if not may_send:
            await steps.end()
        most_sends = request.max_sends if may_send else None
        if waiting := await steps.unsettled(most_sends, request.operation):
            # The workflow heeds only the wake-up for the step that it holds for. Once that step is
            # known, it must be told which one to hold for next.
            request = request._replace(hold=request.hold and waiting.record.id == request.operation)
            response = await self._wait(request, waiting.record, waiting.pause, info)
        elif may_send:
            serializers = runtime.payloads.serializers
            progress = await encode_progress(serializers, info, self._name, request.progress)
            response = StatusResponse("send", counts_sends=True, progress=progress)
        else:
            await steps.leave_uncollected()
            response = StatusResponse("give up")
        return response._replace(has_steps=True)


class _GuardedStatus(_Status):
    def __init__(
        self, guard: Guard, store: SqlStore, histories: Histories, guarded: GuardedActivity
    ) -> None:
        super().__init__(guard, store, histories)
        self._guarded = guarded

    async def answer(
        self, request: StatusRequest, args: Sequence[RawValue]
    ) -> StatusResponse | RawValue:
        info, guarded = activity.info(), self._guarded
        serializers = self._guard.runtime.payloads.serializers
        try:
            found = await self._guard.check(guarded, self._attempt_for(request, args, info))
        except RecordMissing:
            return _ASK_WITH_THE_REQUEST
        if isinstance(found, Replay):
            # A converter that depends on its context could not read the stored payload as this
            # activity's result. The workflow must then run the guarded activity, which replays it.
            return (
                StatusResponse("replay")
                if serializers.converter_reads_context
                else RawValue(found.payload)
            )
        record = found.record
        # For an undo that is still waiting for its original, the record is the original's.
        is_own = record.name == guarded.name
        if found.must_wait:
            pause = self._pause_for(found)
            response = await self._wait(request, record, pause, info, is_held=found.is_held)
        elif found.is_given_up:
            response = StatusResponse("give up", record.id)
        elif await self._was_stopped(request, info):
            stopped = request._replace(may_send=False, max_sends=0, started_event_id=0)
            return await self.answer(stopped, args)
        elif is_own or request.may_send or request.max_sends:
            response = StatusResponse(
                "send",
                record.id,
                counts_sends=not guarded.declaration.transactional,
                progress=await encode_progress(
                    serializers, info, guarded.activity_name, request.progress
                ),
            )
        else:
            # The original has settled, and its undo may not send. The guard needs the undo's own
            # arguments in order to end that call.
            return _ASK_WITH_THE_REQUEST
        return response._replace(recorded=is_own and bool(record.revision))

    def _attempt_for(
        self, request: StatusRequest, args: Sequence[RawValue], info: activity.Info
    ) -> Attempt:
        origin = origin_of(info)
        # The arguments are the same payloads that the guarded activity was sent, so they belong to
        # its serialisation context. Only requests from release 0.1.0, which name no call, had their
        # arguments serialised for the status activity.
        if request.call:
            origin = replace(origin, activity_type=self._guarded.activity_name)
        return Attempt.for_status(
            origin,
            args,
            may_send=request.may_send,
            age=request.age + (info.started_time - info.scheduled_time).total_seconds(),
            call_id=request.call and call_id(info, request.call),
            operation=request.operation,
            max_sends=request.max_sends,
            voids=request.voids,
            given_up=received.get().given_up,
        )

    def _pause_for(self, found: ReconcileResult) -> float:
        guarded, record = self._guarded, found.record
        blocking = guarded.original if guarded.original and record.undo else guarded
        pause = max(
            proof.pause_before_asking(record, blocking.policy),
            self._guard.runtime.bulkheads[blocking.name].delay(),
        )
        # The decision that releases a held call may be stored on another record, which does not
        # wake this workflow. So the workflow has to poll.
        return min(pause, _LONGEST_PAUSE_WHEN_HELD) if found.is_held else pause


def status_activity_for(
    guard: Guard, store: SqlStore, histories: Histories, source: GuardedActivity | str
) -> Callable[..., Any]:
    """Build the activity `<name>.status`, which takes a status request and the call's arguments.

    `source` is the guarded activity, or the name of an activity with steps.
    """
    answering: _Status
    if isinstance(source, str):
        answering, name, count = _StepsStatus(guard, store, histories, source), source, 0
    else:
        answering = _GuardedStatus(guard, store, histories, source)
        name, count = source.activity_name, len(source.parameters.names)

    async def status(request: dict[str, Any], *args: RawValue) -> Any:
        try:
            found = await answering.answer(StatusRequest.within(request), args)
        except Exception as raised:
            error = with_failure_metadata(raised, source, is_in_doubt=True)
        else:
            return found.as_result() if isinstance(found, StatusResponse) else found
        status_errors.get([]).append(error)
        raise error

    # The guard needs each argument undecoded, exactly as the workflow wrote it. The SDK matches
    # type hints to arguments by position, so the signature needs one `RawValue` for each.
    hints = {"question": dict, **{f"argument_{n}": RawValue for n in range(count)}}
    parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in hints]
    status.__annotations__, vars(status)["__signature__"] = hints, Signature(parameters)
    return activity.defn(name=status_activity(name))(status)
