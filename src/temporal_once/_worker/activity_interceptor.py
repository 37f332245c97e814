"""Passes each attempt of a guarded activity to the guard, and its outcome back to Temporal.

`AttemptInterceptor` runs before the user's interceptors, and decodes the arguments. Then
`GuardInterceptor` runs after them, and heartbeats while `run_attempt` calls the guard. If the
attempt fails, `with_failure_metadata` adds what the workflow needs in order to take over.
"""

import asyncio
import dataclasses
import math
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
)

from temporal_once import _sdk
from temporal_once._guard.attempt import Attempt
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.declarations.with_steps import StepsByDeclaration
from temporal_once._guard.guard import Guard
from temporal_once._guard.outcomes import copy_of
from temporal_once._guard.payloads import Replay, error_type
from temporal_once._guard.serializers import Serializer, Serializers
from temporal_once._guard.steps.activity_attempt import StepsAttempt
from temporal_once._protocol import (
    GIVEN_UP_HEADER,
    NOTHING_GIVEN_UP,
    CallHeader,
    FailureMetadata,
    GivenUp,
    given_up_in,
    pack,
    status_activity,
    unpack,
)
from temporal_once._rules.operations.callers import AsyncCompletion
from temporal_once._rules.operations.origin import Origin
from temporal_once._worker.unguarded_effects import admit_unguarded
from temporal_once._worker.workflow_history import Histories
from temporal_once.errors import CallError, InvalidRequest, NothingToUndo, OutcomeUnknown

# The key of a heartbeat detail. Its value is the number of attempts, counted from the first, that
# all failed to decode their arguments and so cannot have sent anything.
_UNREAD = "temporal_once.unread_attempts"
_NO_HEADER = CallHeader()
_BEATS_PER_TIMEOUT = 4
# An attempt that is scheduled within this long of its activity is taken to be the original one.
_SAME_MOMENT = timedelta(milliseconds=100)


class Received(NamedTuple):
    """What the workflow sent with an activity, kept for the code that runs inside interceptors."""

    header: CallHeader = _NO_HEADER
    payloads: Sequence[Payload] | None = None  # These are the arguments as they arrived.
    is_decoded: bool = True  # It is False if the activity's current types cannot read them.
    given_up: GivenUp = NOTHING_GIVEN_UP


received: ContextVar[Received] = ContextVar("temporal_once.received", default=Received())  # noqa: B039
# A status activity adds its error to this list, so that `_StatusInbound` can raise the same error
# whatever the user's interceptors make of it.
status_errors: ContextVar[list[Exception]] = ContextVar("temporal_once.status_errors")


class AttemptInterceptor(Interceptor):
    """Prepares each attempt of a guarded activity, before any of the user's interceptors run.

    It decodes the arguments and keeps their payloads. When a workflow sends a call again as a new
    activity, it also carries over the attempt number and the heartbeat details, so that the user's
    code sees an ordinary retry.
    """

    def __init__(self, hints: Mapping[str, list[type] | None], serializers: Serializers) -> None:
        """`hints` maps each guarded activity's name to the types of its arguments."""
        self.hints = hints
        self.serializers = serializers
        self._status_activities = {status_activity(name) for name in hints}

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        name = activity.info().activity_type
        if name in self._status_activities:
            return _StatusInbound(next)
        return _AttemptSetupInbound(next, self) if name in self.hints else next


class _StatusInbound(ActivityInboundInterceptor):
    """Keeps the user's interceptors from changing how a status activity fails.

    An interceptor may raise an error of its own, or replace or swallow the guard's. None of that
    says anything about the operation. So if the guard raised an error, that error is raised again.
    Any other becomes `OutcomeUnknown`, which Temporal retries.
    """

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        raised: list[Exception] = []
        status_errors.set(raised)
        received.set(Received(given_up=given_up_in(input.headers)))
        try:
            result = await self.next.execute_activity(input)
        except CancelledError:
            raise
        except Exception as error:
            if not raised:
                message = f"An interceptor failed the status query with {error_type(error)}."
                raise OutcomeUnknown(message) from error
        else:
            if not raised:
                return result
        raise raised[-1]


class _AttemptSetupInbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, owner: AttemptInterceptor) -> None:
        self.next = next
        self._owner = owner

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._outbound = _AttemptSetupOutbound(outbound)
        self.next.init(self._outbound)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info, (header, given_up) = self._outbound.info(), _read_headers(input)
        # `is_unread` is true if no earlier attempt of this call has decoded the arguments, so none
        # can have sent. Earlier attempts say so in their heartbeat details, because without the
        # arguments there is no key under which to store anything.
        is_unread = not header.attempts and info.attempt == 1
        if info.heartbeat_details or header.attempts:
            is_unread |= info.heartbeat_details == [{_UNREAD: info.attempt - 1}]
            self._outbound.resumed = await self._resumed(info, header)
        hints, payloads = self._owner.hints[info.activity_type], None
        if hints and len(hints) == len(input.args):
            payloads = [argument.payload for argument in input.args]
            try:
                input.args = activity.payload_converter().from_payloads(payloads, hints)
            except Exception as error:
                if is_unread:
                    self._outbound.heartbeat({_UNREAD: info.attempt})
                    # The error is retryable, because during a deploy the next attempt may go to a
                    # worker that can decode the arguments.
                    kind = InvalidRequest.__name__
                    metadata = FailureMetadata(info.activity_type).as_detail()
                    raise ApplicationError(
                        "Failed decoding arguments", metadata, type=kind
                    ) from error
                # An earlier attempt may have sent, so this error must not end the call. The guard
                # goes on without the arguments.
                received.set(Received(header, payloads, False, given_up))
                return await self.next.execute_activity(input)
        received.set(Received(header, payloads, True, given_up))
        return await self.next.execute_activity(input)

    async def _resumed(self, info: activity.Info, header: CallHeader) -> activity.Info:
        """Return `info` with the attempt count and heartbeat details of the call's earlier sends.

        The plugin's own `_UNREAD` detail is removed, so that the user's code never sees it.
        """
        details = [d for d in info.heartbeat_details if not (type(d) is dict and _UNREAD in d)]
        if header.progress and not details:
            serializer = _for_progress(self._owner.serializers, info, info.activity_type)
            payloads = await serializer.deserialize(unpack(header.progress)[0].data)
            details = activity.payload_converter().from_payloads(payloads)
        attempt = header.attempts + info.attempt
        return dataclasses.replace(info, attempt=attempt, heartbeat_details=details)


class _AttemptSetupOutbound(ActivityOutboundInterceptor):
    """Makes `activity.info()` return the `resumed` information, if there is any."""

    resumed: activity.Info | None = None

    def info(self) -> activity.Info:
        return self.resumed or self.next.info()


async def encode_progress(
    serializers: Serializers, info: activity.Info, activity_name: str, progress: str
) -> str:
    """Pass packed heartbeat details through the user's codec, for the next send's header.

    Temporal does not apply the codec to headers, so the details would otherwise be in plain text.
    """
    if not progress:
        return ""
    serializer = _for_progress(serializers, info, activity_name)
    return pack([Payload(data=(await serializer.encode(unpack(progress), sys.maxsize)).inline)])


def _for_progress(serializers: Serializers, info: activity.Info, activity_name: str) -> Serializer:
    """Return a serializer whose context is the same in the status activity and in the next send.

    The first encodes the heartbeat details and the second decodes them, so the context leaves out
    the activity id and always names the guarded activity.
    """
    return serializers.at(
        Origin(
            info.namespace,
            None,
            activity_name,
            info.task_queue,
            info.workflow_id,
            info.workflow_type,
            info.is_local,
        )
    )


def origin_of(info: activity.Info) -> Origin:
    return Origin(
        info.namespace,
        info.activity_id,
        info.activity_type,
        info.task_queue,
        info.workflow_id,
        info.workflow_type,
        info.is_local,
    )


class _Headers(NamedTuple):
    call: CallHeader = _NO_HEADER
    given_up: GivenUp = NOTHING_GIVEN_UP


def _read_headers(input: ExecuteActivityInput) -> _Headers:
    if not input.headers:  # A plain call from a run that has met no fault has none.
        return _Headers()
    return _Headers(CallHeader.within(input.headers) or _NO_HEADER, given_up_in(input.headers))


def call_id(info: activity.Info, name: str) -> str:
    """Qualify a call's name, which is unique only within its run, with the id of that run."""
    return f"{info.workflow_run_id or info.activity_run_id}/{name}"


def _was_scheduled_again(info: activity.Info) -> bool:
    """Whether an earlier attempt may have run, even if this one has the number 1.

    A reset starts the attempt numbers again, but keeps the time at which the activity was first
    scheduled. So an attempt that was scheduled later than its activity is not the original one.
    """
    delay = info.current_attempt_scheduled_time - info.scheduled_time
    return delay > _SAME_MOMENT and info.in_workflow and not info.is_local


def _age_of(info: activity.Info) -> float:
    """Seconds from the activity's scheduling to this attempt's start.

    Both times are the server's. They are never compared with the worker's clock, which may differ.
    """
    return (info.started_time - info.scheduled_time).total_seconds()


def time_left(info: activity.Info, age: float | None = None) -> float:
    """Seconds from the attempt's start to its timeout."""
    left = info.start_to_close_timeout.total_seconds() if info.start_to_close_timeout else math.inf
    if info.schedule_to_close_timeout:
        age = _age_of(info) if age is None else age
        left = min(left, info.schedule_to_close_timeout.total_seconds() - age)
    return left


def current_attempt(
    args: Sequence[Any], invoke: Callable[[Sequence[Any]], Awaitable[Any]]
) -> Attempt:
    """Build the guard's `Attempt` from Temporal's context of the current activity."""
    info, (header, payloads, is_decoded, given_up) = activity.info(), received.get()
    age = _age_of(info)
    return Attempt(
        origin_of(info),
        args,
        invoke,
        asyncio.get_running_loop().time() + time_left(info, age),
        info.attempt,
        info.workflow_run_id,
        age,
        (info.retry_policy and info.retry_policy.non_retryable_error_types) or (),
        *_sdk.cancellation(),
        call_id(info, header.call or info.activity_id),
        payloads,
        is_decoded,
        _was_scheduled_again(info),
        header.operation,
        header.max_sends,
        lambda: AsyncCompletion(
            info.workflow_run_id or info.activity_run_id,
            info.activity_id,
            info.attempt - header.attempts,
        ),
        given_up=given_up,
    )


def steps_attempt(guard: Guard, steps: StepsByDeclaration, attempt: Attempt) -> StepsAttempt:
    """Prepare the current attempt of an activity with steps, from Temporal's context."""
    info = activity.info()
    # Time that a test server has skipped would make the call look older than the guard.
    skips_time = guard.runtime.temporal.skips_time
    header = received.get().header
    attempt.age = 0.0 if skips_time else attempt.age + header.age
    # An attempt that gave its number back is followed by another with the number 1.
    attempt.is_retry |= bool(header.age)
    limit = info.retry_policy.maximum_attempts if info.retry_policy else 0
    return StepsAttempt(
        guard,
        steps,
        attempt,
        started_at=info.started_time.timestamp(),
        most_attempts=attempt.max_sends or limit,
    )


class GuardInterceptor(Interceptor):
    """Runs guarded activities through the guard, after all of the user's interceptors.

    It also heartbeats for them and for their status activities. Before an unguarded activity that
    is not `harmless`, it flags the keys of the calls that the workflow has given up on.
    """

    def __init__(
        self,
        guard: Guard,
        guarded_activities: Sequence[GuardedActivity],
        steps: Mapping[str, StepsByDeclaration],
        histories: Histories,
        harmless: Collection[str],
    ) -> None:
        """`steps` has the steps of each activity that has any, by the activity's name."""
        self.guard, self.histories, self.harmless, self.steps = guard, histories, harmless, steps
        self.guarded_activities = {guarded.activity_name: guarded for guarded in guarded_activities}
        self.status_activities = {
            status_activity(name) for name in (*self.guarded_activities, *steps)
        }

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _GuardInbound(next, self)


class _GuardInbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, owner: GuardInterceptor) -> None:
        self.next = next
        self._owner = owner

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heartbeater = _Heartbeater(outbound)
        self.next.init(self._heartbeater)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info, guard = self._heartbeater.info(), self._owner.guard
        guarded = self._owner.guarded_activities.get(info.activity_type)
        steps = self._owner.steps.get(info.activity_type)
        if not (guarded or steps or info.activity_type in self._owner.status_activities):
            if GIVEN_UP_HEADER in input.headers and info.activity_type not in self._owner.harmless:
                await self._admit_unguarded(info, input)
            return await self.next.execute_activity(input)

        def invoke(args: Sequence[Any]) -> Awaitable[Any]:
            input.args = args
            return self.next.execute_activity(input)

        if steps:
            running = steps_attempt(guard, steps, current_attempt(input.args, invoke))
            self._heartbeater.start(info, only_while=running.state.is_waiting)
            try:
                return await run_with_steps(running, self._progress)
            finally:
                self._heartbeater.stop()
        self._heartbeater.start(info)
        try:
            if guarded is None:
                return await invoke(input.args)
            header = received.get().header
            result = await run_attempt(
                guard,
                guarded,
                current_attempt(input.args, invoke),
                header,
                self._progress,
                lambda: self._owner.histories.is_stopped(info, header),
            )
        finally:
            self._heartbeater.stop()
        return as_result(guard, result) if type(result) is Replay else result

    async def _admit_unguarded(self, info: activity.Info, input: ExecuteActivityInput) -> None:
        header, given_up = _read_headers(input)
        call = call_id(info, header.call or info.activity_id)
        guard, name = self._owner.guard, info.activity_type
        self._heartbeater.start(info)
        try:
            await admit_unguarded(guard, name, call, given_up, time_left(info))
        finally:
            self._heartbeater.stop()

    def _progress(self) -> str:
        details = self._heartbeater.details
        return pack(activity.payload_converter().to_payloads(details)) if details else ""


def as_result(guard: Guard, replay: Replay) -> Any:
    """Turn a stored result into the activity's return value.

    The payload is returned undecoded, so that a result type which has changed since cannot alter
    it. That is not possible if the converter depends on its serialisation context, because the
    payload was written in the context of another activity.
    """
    if guard.runtime.payloads.serializers.converter_reads_context:
        return replay.value()
    return RawValue(replay.payload)


class _Heartbeater(ActivityOutboundInterceptor):
    """Heartbeats on an activity's behalf, so that it does not time out while the guard waits.

    It stops at the activity's own first heartbeat. From then on, further heartbeats from here would
    hide a hung body from Temporal. For an activity with steps it goes on, but only beats while a
    step waits.
    """

    _timer: asyncio.TimerHandle | None = None
    _only_while: Callable[[], bool] | None = None

    def start(self, info: activity.Info, only_while: Callable[[], bool] | None = None) -> None:
        self._only_while = only_while
        # Each heartbeat replaces the stored details, so ours repeat those of the previous attempt.
        self.details = info.heartbeat_details
        if info.heartbeat_timeout:
            self._every = info.heartbeat_timeout.total_seconds() / _BEATS_PER_TIMEOUT
            self._timer = asyncio.get_running_loop().call_later(self._every, self._beat)

    def _beat(self) -> None:
        if self._only_while is None or self._only_while():
            self.next.heartbeat(*self.details)
        self._timer = asyncio.get_running_loop().call_later(self._every, self._beat)

    def heartbeat(self, *details: Any) -> None:
        if self._only_while is None:
            self.stop()
        self.details = details
        self.next.heartbeat(*details)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()


async def run_attempt(
    guard: Guard,
    guarded: GuardedActivity,
    attempt: Attempt,
    header: CallHeader,
    progress: Callable[[], str],
    is_stopped: Callable[[], Awaitable[bool]],
) -> Any:
    """Run one attempt through the guard, and add failure metadata to the error if it fails.

    To "hand back" is to make a failure non-retryable, so that the activity ends and the workflow
    runs the status query as an activity of its own. That happens at the first fault if the header
    asks for it, as `execute` does, and when the call has used up its sends.

    Args:
        progress: Returns the attempt's latest heartbeat details, packed.
        is_stopped: Says whether an operator has paused the activity or taken its retries away. The
            header's request to hand back is then ignored, because the workflow would send again in
            a new activity, which the operator has not stopped.
    """
    # A transactional activity commits its effect with its record, so it is never in doubt. The
    # workflow has no status query to run for it, and the body's errors pass through unchanged.
    is_transactional = guarded.declaration.transactional
    hands_back = header.hand_back and not is_transactional
    number = attempt.number
    # The SDK goes on retrying a local activity after its schedule-to-close timeout, although no
    # body may start any more. Only the workflow can end such a call.
    is_too_late = attempt.origin.is_local and attempt.deadline <= guard.runtime.loop.time()
    try:
        if hands_back and number > 1:
            # The previous attempt did not hand back, as when it timed out or its worker died. This
            # attempt only does that in its place, so it does not count against the call's limit.
            number -= 1
            raise OutcomeUnknown(f"An attempt of {guarded.name} ended without a word.")
        return await guard.run(guarded, attempt)
    except Exception as raised:
        may_retry = isinstance(raised, CallError) and not raised.non_retryable
        if hands_back and may_retry and await is_stopped():
            hands_back = False
        error = with_failure_metadata(
            raised,
            guarded,
            is_in_doubt=number > 1 and not is_transactional,
            hand_back=hands_back or is_too_late or 0 < attempt.max_sends <= attempt.sends,
            attempt=number,
            progress=progress(),
            on_doubt=_on_doubt(attempt),
        )
    # Inside the `except` block, Python would chain the original error to this copy of it.
    raise error


async def run_with_steps(running: StepsAttempt, progress: Callable[[], str]) -> Any:
    """As `run_attempt`, for an activity with steps. It hands back only if Temporal cannot retry."""
    state, attempt = running.state, running.state.attempt
    try:
        return await running.run()
    except OutcomeUnknown as raised:
        if not state.is_guards_business:
            raise
        is_spent = not raised.waited and 0 < attempt.max_sends <= state.counted
        is_too_late = attempt.origin.is_local and state.is_past_deadline()
        error = with_failure_metadata(
            raised,
            state.activity,
            is_in_doubt=True,
            hand_back=is_spent or is_too_late or not state.is_wait_stored,
            # An attempt that could not take itself out of the count gives its number back.
            attempt=attempt.number - (not state.is_wait_stored),
            progress=progress(),
            on_doubt=_on_doubt(attempt),
        )
    raise error


def _on_doubt(attempt: Attempt) -> Literal["raise", "wait"]:
    return "raise" if OutcomeUnknown.__name__ in attempt.non_retryable_types else "wait"


def with_failure_metadata(
    error: Exception,
    source: GuardedActivity | str,
    *,
    is_in_doubt: bool,
    hand_back: bool = False,
    attempt: int = 0,
    progress: str = "",
    on_doubt: Literal["", "raise", "wait"] = "",
) -> Exception:
    """Return a copy of the guard's error whose last detail is the `FailureMetadata`.

    An error that is not the guard's, such as a codec's, is returned unchanged unless `is_in_doubt`
    says that an earlier attempt may have sent. Then it is wrapped in `OutcomeUnknown`, so that the
    workflow does not take it to mean that the call failed.

    `source` is the guarded activity, or the name of an activity with steps.
    """
    name, original = (
        (source, None) if isinstance(source, str) else (source.activity_name, source.original)
    )
    known = FailureMetadata.on(error)
    if isinstance(error, CancelledError) or (known and known.activity == name):
        return error
    if not isinstance(error, CallError):
        if not is_in_doubt:
            return error
        cause = error
        error = OutcomeUnknown(f"The guard of {name} failed with {error_type(cause)}.")
        error.__cause__ = cause
    original = original if isinstance(error, NothingToUndo) else None
    metadata = FailureMetadata(
        name,
        error.operation,
        undoes=original.activity_name if original else "",
        attempt=attempt,
        handed_back=hand_back and not error.non_retryable,
        progress=progress,
        waited=error.waited,
        on_doubt=on_doubt if isinstance(error, OutcomeUnknown) else "",
        has_steps=isinstance(source, str),
    )
    # The metadata goes on a copy, because a body may raise the same instance in another attempt.
    copy = copy_of(error)
    ApplicationError.__init__(
        copy,
        error.message,
        *error.details,
        metadata.as_detail(),
        type=error.type,
        non_retryable=error.non_retryable or hand_back,
        next_retry_delay=error.next_retry_delay,
        category=error.category,
    )
    return copy
