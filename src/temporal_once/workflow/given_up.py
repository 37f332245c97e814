"""Remembers the calls that ended "not applied", so that what follows them can flag their keys.

A workflow that hears "not applied" may refund, or pay through another provider. If a second run
then sent the same key, both would stand. So each later activity carries these calls in a header,
and its worker flags their keys before it runs. Where an effect was under way already, the workflow
has the key flagged by an activity of the plugin's.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, FailureError

from temporal_once._protocol import (
    FLAG_ACTIVITY,
    GIVEN_UP_SIGNAL,
    MOST_CALLS,
    REPORTED_ARGUMENTS,
    GivenUp,
    GivenUpCall,
    given_up_header,
    given_up_in,
    pack,
)
from temporal_once.workflow import failures
from temporal_once.workflow.replay import recorded, warn

# Only a guarded activity is sure to flag the calls in its header. Until one has run, the workflow
# keeps more calls, since one that it forgot might never be flagged.
_MOST_UNFLAGGED_CALLS = 20 * MOST_CALLS
_MOST_QUEUES = 3
# Packing makes arguments a third larger, and Temporal ends a workflow over a payload of 2 MB.
_MOST_REPORTED_BYTES = 1_000_000
_FLAG_RETRIES = RetryPolicy(
    initial_interval=timedelta(milliseconds=100),
    backoff_coefficient=1,
    maximum_attempts=failures.MOST_REFUSALS,
)
_FLAG_TIMEOUT = timedelta(seconds=30)


class Effect(NamedTuple):
    """An activity or a child workflow, which may change something outside the workflow."""

    name: str
    task_queue: str | None


class LateResult(NamedTuple):
    """A call that gave its result although it had been cancelled."""

    call: GivenUpCall
    args: Sequence[RawValue] = ()


class RunState(Protocol):
    """What the given-up calls need to know of their workflow run."""

    guarded_queues: set[str]
    ended_at: dict[Effect, float]
    hides_child_result: dict[str, Callable[[], bool]]
    late_result: LateResult | None

    def has_store(self) -> bool: ...

    def effects_since(self, moment: float, *, but: Hashable) -> list[Effect]: ...


class GivenUpCalls:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._calls: dict[GivenUpCall, Hashable] = {}
        """Each call has a digest of its request, by which a later try of it is recognised."""
        self._runs: list[str] = []
        """The other runs that may make these calls again without a review."""
        self._reports: list[asyncio.Task[None]] = []
        self._signals = 0
        self._lost_results: set[str] = set()  # These are the ids of children.

    def forget_other_runs(self) -> None:
        """After a reset, give up the right to repeat other runs' calls.

        A reset run does not know what the run did after the reset point.
        """
        self._runs.clear()

    def __bool__(self) -> bool:
        return bool(self._calls or self._runs)

    def header(self) -> dict[str, Payload]:
        """Return the header that tells an activity, a child or the next run of these calls."""
        header = given_up_header(GivenUp(list(self._calls), [*self._runs, workflow.info().run_id]))
        self.drop_oldest(_MOST_UNFLAGGED_CALLS)
        return header

    def drop_oldest(self, but: int = MOST_CALLS) -> None:
        """Forget the oldest calls. Every later header repeats the rest, and must stay small."""
        if len(self._calls) > but:
            self._calls = dict(list(self._calls.items())[-but:])

    def inherit(self, info: workflow.Info) -> None:
        """Take over the calls of the parent, or of the run that continued as this one."""
        inherited = given_up_in(info.headers)
        self._calls = dict.fromkeys(inherited.calls)
        # Temporal also copies the headers to a workflow's retry. A retry must not count as the run
        # that failed, so the list is kept only if its sender is this run's parent or predecessor.
        if (info.continued_run_id or (info.parent and info.parent.run_id)) in inherited.runs[-1:]:
            self._runs = list(inherited.runs)[-MOST_CALLS:]

    def forget(self, request: Hashable) -> None:
        """Forget the calls that had this request, because a later call has superseded them."""
        self._calls = {call: made for call, made in self._calls.items() if made != request}

    def add(self, call: GivenUpCall, request: Hashable) -> None:
        # Each call of an activity with steps may have sent other steps, so none replaces another.
        if request is not None and not call.call_with_steps:
            self.forget(request)
        self._calls[call] = request

    def adopt(self, child_run: str | None) -> None:
        """Let a child that was told of the calls make them again, as this run itself could."""
        if self._calls and child_run:
            self._runs = [*self._runs, child_run][-MOST_CALLS:]

    def has(self, request: Hashable) -> bool:
        return request in self._calls.values()

    def listen_to_children(self) -> None:
        if workflow.get_signal_handler(GIVEN_UP_SIGNAL) is None:
            workflow.set_signal_handler(GIVEN_UP_SIGNAL, self._hear_from_child)

    def _hear_from_child(self, message: dict[str, Any]) -> None:
        told = GivenUp.from_json(message)
        [call] = told.calls
        is_hidden = self._run.hides_child_result.get(message["child"], lambda: True)
        if message.get("has_result") and not is_hidden():
            # This run will hear of it, but its own parent may not.
            self._run.late_result = LateResult(call)
            return
        if message.get("has_result"):
            self._lost_results.add(message["child"])
        if message.get("has_result") and not call.local_name:
            self._run.guarded_queues.add(call.task_queue)
        self.add(call, None)
        self._runs = list(dict.fromkeys([*self._runs, *told.runs]))[-MOST_CALLS:]
        self._signals += 1
        made_at = message["made_at"]
        beside = self._run.effects_since(made_at, but=message["child"])
        self.report(call, made_at, beside, f"signal-{self._signals}", is_wanted=True)

    def note_lost_result(
        self,
        name: str,
        task_queue: str,
        child: workflow.ChildWorkflowHandle[Any, Any],
        *,
        is_wanted: bool,
    ) -> None:
        """Report a child that completed without noticing that this run had stopped waiting."""
        if child.id not in self._lost_results:
            self._lost_results.add(child.id)
            number, run = len(self._lost_results), child.first_execution_run_id or ""
            call = GivenUpCall(name, task_queue, child.id, run, doubt_number=1, is_whole_run=True)
            if is_wanted:
                self.add(call, None)
            self.report(call, workflow.time(), [], f"child-{number}", is_wanted=is_wanted)

    def report(
        self,
        call: GivenUpCall,
        made_at: float,
        beside: list[Effect],
        name: str,
        *,
        is_wanted: bool,
        args: Sequence[RawValue] = (),
    ) -> None:
        """Have a call's key flagged at once if that is needed, and tell the parent of the call.

        It is needed if the call is in doubt, or if other effects ran `beside` it, since no later
        activity may come to carry it in a header. `name` makes the recorded choices unique.
        """
        if recorded(f"once-flag-{name}", is_wanted and (bool(beside) or call.is_in_doubt)):
            self._start(self._flag(call, beside, args))
        self._tell_parent(call, name, is_wanted, made_at=made_at)

    def offer_to_parent(self, late: LateResult) -> None:
        """Tell the parent of a call that gave its result after the parent had cancelled this run.

        The run is about to return a result. Only the parent knows whether anything will read that.
        """
        more = _reported_arguments(*late)
        self._tell_parent(
            late.call, "result", True, made_at=workflow.time(), has_result=True, **more
        )

    def _tell_parent(self, call: GivenUpCall, name: str, is_wanted: bool, **more: object) -> None:
        info = workflow.info()
        parent = info.parent if info.parent and info.parent.namespace == info.namespace else None
        if parent and recorded(f"once-tell-{name}", is_wanted):
            message = GivenUp([call], [call.run_id, info.run_id]).as_json()
            message |= {"child": info.workflow_id, **more}
            self._start(_tell(parent.workflow_id, message))

    def _start(self, report: Coroutine[Any, Any, None]) -> None:
        self._reports = [task for task in self._reports if not task.done()]
        self._reports.append(asyncio.create_task(report))

    async def _flag(
        self, call: GivenUpCall, beside: list[Effect], args: Sequence[RawValue]
    ) -> None:
        queues = self._queues_with_store(call, beside)
        report = GivenUp([call]).as_json() | _reported_arguments(call, args)
        while queues:
            try:
                await workflow.execute_activity(
                    FLAG_ACTIVITY,
                    args=[report, [effect.name for effect in beside]],
                    task_queue=queues[0],
                    schedule_to_start_timeout=_FLAG_TIMEOUT,
                    start_to_close_timeout=_FLAG_TIMEOUT,
                    retry_policy=_FLAG_RETRIES,
                )
                return
            except ActivityError as error:
                if failures.is_refused(error) or failures.never_started(error):
                    del queues[0]
                else:
                    warn("Flagging a key of %s failed, and is tried again.", call.activity)
                    await workflow.sleep(_FLAG_TIMEOUT)
        warn("No worker with the store came to flag a key of %s.", call.activity)

    def _queues_with_store(self, call: GivenUpCall, beside: list[Effect]) -> list[str]:
        """List the task queues whose workers may have the store, the likeliest first.

        Another worker may put them in another order on replay. That is safe, because Temporal does
        not compare an activity's task queue with the history.
        """
        own = workflow.info().task_queue
        queues = [call.task_queue, *(effect.task_queue or own for effect in beside), own]
        queues += [effect.task_queue for effect in self._run.ended_at if effect.task_queue]
        queues += sorted(self._run.guarded_queues)

        def likelihood(queue: str) -> tuple[bool, ...]:
            # The call's own queue comes last unless it has answered, since it may have no worker.
            is_the_calls = queue == call.task_queue
            return (
                queue in self._run.guarded_queues and is_the_calls,
                queue in self._run.guarded_queues,
                is_the_calls and bool(call.operation),
                queue == own and self._run.has_store(),
                queue != own and not is_the_calls,
            )

        return sorted(dict.fromkeys(queues), key=likelihood, reverse=True)[:_MOST_QUEUES]

    async def finish_reports(self) -> None:
        """Wait for the flags before the run closes. Otherwise the next run could outrun them."""
        while not all(report.done() for report in self._reports):
            with suppress(asyncio.CancelledError):
                await workflow.wait_condition(lambda: all(each.done() for each in self._reports))


def _reported_arguments(call: GivenUpCall, args: Sequence[RawValue]) -> dict[str, str]:
    """Return what a report must hold so that workers can find the call's key in this history.

    A call that is cancelled in the workflow task that made it leaves no event of its own.
    """
    payloads = [argument.payload for argument in args] if call.is_found_by_arguments else []
    fits = sum(payload.ByteSize() for payload in payloads) <= _MOST_REPORTED_BYTES
    return {REPORTED_ARGUMENTS: pack(payloads)} if payloads and fits else {}


async def _tell(parent: str, message: dict[str, Any]) -> None:
    # The signal fails if the parent has closed. It then starts no effect, and need not know.
    with suppress(FailureError):
        await workflow.get_external_workflow_handle(parent).signal(GIVEN_UP_SIGNAL, message)
