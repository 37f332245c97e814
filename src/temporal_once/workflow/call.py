"""One call of an activity from a workflow, and what its run must remember of it."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.converter import ActivitySerializationContext, WithSerializationContext
from temporalio.worker import StartActivityInput, StartLocalActivityInput

from temporal_once import _sdk, errors
from temporal_once._guard.declarations.with_steps import StepsDeclaration
from temporal_once._protocol import CallHeader, FailureMetadata, GivenUpCall
from temporal_once.workflow import failures
from temporal_once.workflow.failures import cause_of, failed_with, is_cancellation
from temporal_once.workflow.given_up import Effect, LateResult
from temporal_once.workflow.replay import recorded
from temporal_once.workflow.run import Declared, Run

Input = StartActivityInput | StartLocalActivityInput
_CLOCKS_DIFFER_BY = 0.5  # Several of Temporal's hosts may time the events of one history.


def serialized(activity: str, args: Sequence[Any], task_queue: str | None) -> list[RawValue]:
    """Serialise arguments now, so that the workflow cannot change them by changing an object."""
    converter, info = workflow.payload_converter(), workflow.info()
    if isinstance(converter, WithSerializationContext):
        converter = converter.with_context(
            ActivitySerializationContext(
                namespace=info.namespace,
                workflow_id=info.workflow_id,
                workflow_type=info.workflow_type,
                activity_id=None,
                activity_type=activity,
                activity_task_queue=task_queue or info.task_queue,
                is_local=False,
            )
        )
    return [RawValue(payload) for payload in converter.to_payloads(args)]


class Call:
    """One call of an activity that may be guarded. It may take several activities to finish.

    `voids` says what happens when the call runs out of sends. If it is true, as for `execute`, the
    key is closed and the call raises `Voided`. Otherwise only the call's own late attempts are
    stopped, the key stays open, and the call raises its last error.
    """

    def __init__(
        self, input: Input, start: Callable[[Any], asyncio.Future[Any]], *, voids: bool
    ) -> None:
        self.run = Run.current()
        self.activity = input.activity
        self.task_queue: str | None = getattr(input, "task_queue", None)
        self.is_local = isinstance(input, StartLocalActivityInput)
        self.start = start
        self.on_doubt: Callable[[bool], object] = lambda doubting: None
        self.stop_if_cancelled: Callable[[], None] = lambda: None
        self.has_run_closed: Callable[[], bool] = lambda: False
        self.cancelled = False
        self.is_known_guarded = False
        """Whether a failure or a response has come from the guard, which proves it is there."""
        self.is_known_to_have_steps = False
        self.name = ""
        self._number = self.run.next_number("any call")
        self.input, self.voids = input, voids
        self.made_at = workflow.time()
        self.operation = ""
        self.is_recorded = self._has_given_up = False
        self._doubt_number = 0
        self.resends = 0
        self.interruptible: asyncio.Task[Any] | None = None

    @property
    def declaration(self) -> Declared | None:
        return self.run.declaration(self.activity, self.task_queue)

    @property
    def has_steps(self) -> bool:
        if self.is_known_guarded:
            return self.is_known_to_have_steps
        return isinstance(self.declaration, StepsDeclaration)

    def decide(self, choice: str, wanted: bool) -> bool:
        """Make a choice about this call, and record it so that a replay repeats it."""
        return recorded(f"once-{choice}-call-{self._number}", wanted)

    def send(self) -> asyncio.Future[Any]:
        """Start the first activity, which has the caller's own retry policy."""
        input, header = self.input, None
        # The guard tells calls apart by their activity ids, unless the header names them. An id
        # that the user chose may be used twice, and a local activity's changes between attempts.
        if self.voids or input.activity_id or self.is_local:
            self.name = self.run.next_name("call")
            limit = self.retries.maximum_attempts if self.voids else 0
            header = CallHeader(self.name, hand_back=self.voids, max_attempts=limit)
        handle = self.start(self.input_with(header) if header or self.run.given_up else input)
        self.args = _sdk.scheduled_arguments(self.activity) or serialized(
            self.activity, input.args, self.task_queue
        )
        self.activity_id = input.activity_id or str(_sdk.last_activity_number())
        if self.run.given_up and self._flags_keys():
            self.run.given_up.drop_oldest()
        self.run.without_result[self._number] = self.activity, ""
        self._note_steps()
        self.run.note_start(self._number, Effect(self.activity, self.task_queue))
        return handle

    def _note_steps(self) -> None:
        if self.has_steps:
            self.run.unfinished_steps[self._number] = self.declaration

    def _flags_keys(self) -> bool:
        return bool(self.declaration) and self.run.is_effect(self.activity, self.task_queue)

    def input_with(self, header: CallHeader | None) -> Input:
        headers = {**self.input.headers, **(header.as_header() if header else {})}
        if self.run.given_up:
            headers |= self.run.given_up.header()
        return replace(self.input, headers=headers)

    def note_result(self) -> None:
        run = self.run
        run.without_result.pop(self._number, None)
        run.unfinished_steps.pop(self._number, None)
        run.with_result.add(self.activity)
        self._note_queue()
        run.reports_at_close.pop(self._number, None)
        run.note_end(self._number, may_have_applied=True)
        if run.given_up:
            run.given_up.forget(self._digest())

    def _note_queue(self) -> None:
        if not self.is_local and (self.is_known_guarded or self.declaration):
            self.run.guarded_queues.add(self.task_queue or workflow.info().task_queue)

    def note_failure(self, failure: BaseException) -> FailureMetadata | None:
        metadata = FailureMetadata.on(cause_of(failure))
        if metadata is None or metadata.activity != self.activity:
            return None
        self.is_known_guarded, self.is_known_to_have_steps = True, metadata.has_steps
        self._note_steps()
        self._note_queue()
        if metadata.operation and not metadata.undoes:
            self.note_operation(metadata.operation)
        return metadata

    def note_last_error(self, error: BaseException) -> None:
        """Note the error with which the call ends, and whether it leaves the outcome unknown."""
        is_unknown = is_cancellation(error) or failed_with(error, errors.OutcomeUnknown)
        if is_unknown and not self._has_given_up:
            self.run.left_in_doubt.add(self.activity)
            self._note_doubt()
        else:
            self.run.reports_at_close.pop(self._number, None)
        was_applied = failed_with(error, errors.ResultUnavailable)
        is_unsent = failures.is_definite(error) and not (was_applied or self.has_steps)
        self.run.note_end(self._number, may_have_applied=not is_unsent)

    def note_cancellation(self) -> None:
        """Treat the call as in doubt, since the workflow may go on without its outcome."""
        self.has_run_closed = _sdk.closing_check()
        self._note_doubt()

    def note_unheard_result(self) -> None:
        self._doubt_number = 0
        self._note_doubt()

    def note_late_result(self) -> None:
        """Note a result that came despite a cancellation, which this run's parent may not hear."""
        self._doubt_number = self.run.next_number("doubt")
        self.run.late_result = LateResult(self._as_given_up(None), self.args)

    def report_at_close_unless_heard(self) -> None:
        """Have the key flagged if the run closes before the workflow has had the call's outcome.

        That happens if whatever waited for the call has gone on, as `gather` does when another
        branch fails. A cheap effect needs no review.
        """
        if self._number not in self.run.reports_at_close:
            self.report_at_close_if(lambda: self.run.is_effect(self.activity, self.task_queue))

    def report_at_close_if(self, is_unheard: Callable[[], bool]) -> None:
        """Have the call's key flagged when the run closes, if `is_unheard` then says so."""

        def report() -> None:
            if is_unheard():
                self._note_doubt()
                self._report_doubt()

        self.run.reports_at_close[self._number] = report

    def _note_doubt(self) -> None:
        """List the call as given up, so that the run's later effects flag its key first."""
        if not self._doubt_number:
            self._doubt_number = self.run.next_number("doubt")
            self.run.reports_at_close[self._number] = self._report_doubt
            if self.is_known_guarded or self.declaration:
                self.run.given_up_calls().add(self._as_given_up(None), self._digest())

    def _report_doubt(self) -> None:
        if self._number in self.run.in_flight:
            # The call's status activity may still be told the outcome, which a closing run will
            # never read. That takes back only the doubt in its header, so report a later one.
            self._doubt_number = self.run.next_number("doubt")
        given_up, call = self.run.given_up_calls(), self._as_given_up(None)
        beside = self.run.effects_since(self.made_at, but=self._number)
        # The call is not in the list if its activity is unguarded, or if a later call with the same
        # request has had the result. There is then nothing to flag.
        is_wanted = given_up.has(self._digest())
        name = f"doubt-{self._number}"
        given_up.report(call, self.made_at, beside, name, is_wanted=is_wanted, args=self.args)

    def note_given_up(self, failure: BaseException) -> None:
        """Note that the call has ended "not applied", with its key still open to other calls."""
        self._has_given_up = True
        self.run.reports_at_close.pop(self._number, None)
        if self.is_known_to_have_steps:
            # The workflow goes on without knowing which of the steps were applied.
            self._doubt_number = self.run.next_number("doubt")
        else:
            self.run.note_end(self._number, may_have_applied=False)
        self.run.given_up_calls().add(self._as_given_up(failure), self._digest())

    def report_given_up(self, failure: BaseException, *, is_wanted: bool) -> None:
        """Have the key flagged, and tell the parent workflow.

        Call this even if `is_wanted` is false. The worker that wrote the history may have known
        more than this one, and a replay must repeat the reports that it made.
        """
        call, name = self._as_given_up(failure), f"call-{self._number}"
        beside = self.run.effects_since(self.made_at, but=self._number)
        self.run.given_up_calls().report(call, self.made_at, beside, name, is_wanted=is_wanted)

    def _as_given_up(self, failure: BaseException | None) -> GivenUpCall:
        """Describe the call for workers. With no `failure`, it is described as still in doubt."""
        info, operation = workflow.info(), self.operation if self.is_recorded else ""
        place = self.activity, self.task_queue or info.task_queue, info.workflow_id, info.run_id
        if self.has_steps:
            name = self.name or self.activity_id
            return GivenUpCall(*place, doubt_number=self._doubt_number, call_with_steps=name)
        return GivenUpCall(
            *place,
            operation,
            0 if operation else getattr(failure, "scheduled_event_id", 0),
            "" if operation else self.activity_id,
            doubt_number=self._doubt_number if failure is None else 0,
            local_name=self.name if self.is_local and not operation else "",
        )

    def _digest(self) -> tuple[str, bytes]:
        data = b"".join(sha256(argument.payload.data).digest() for argument in self.args)
        return self.activity, data

    def cancel(self) -> None:
        """Stop sending. The workflow still asks until it knows whether an earlier send applied."""
        self.cancelled = True
        if self.interruptible:
            self.interruptible.cancel()

    def never_started(self, failure: BaseException) -> bool:
        """Whether no worker took the call, so that it can fail as it would without the guard."""
        # A local attempt leaves no event, so one may have run unseen. After an earlier call of
        # this activity has ended in doubt, this call's failure could be taken to settle that one.
        may_be_hidden = self.is_local or self.activity in self.run.left_in_doubt
        return failures.never_started(failure) and not may_be_hidden

    def may_hide_an_attempt(self) -> bool:
        """Whether a schedule timeout should be checked, although it shows no attempt.

        Temporal forgets the earlier attempts when an operator pauses an activity or changes its
        options. Asking would wait for ever on a dead queue, so it needs some sign of life: either
        the timeout has come sooner than the options allow, or the queue is the workflow's own.
        """
        own = workflow.info().task_queue
        has_workers = own in self.run.guarded_queues or bool(self.run.served.get(self.activity))
        if self.task_queue in (None, own) and has_workers:
            return True
        options = self.input.schedule_to_start_timeout, self.input.schedule_to_close_timeout
        soonest = min((limit.total_seconds() for limit in options if limit), default=math.inf)
        return workflow.time() - self.made_at < soonest - _CLOCKS_DIFFER_BY

    def is_outcome(self, failure: BaseException) -> bool:
        """Whether a definite failure of a send ends the call, or the guard must be asked."""
        if self.note_failure(failure):
            return True
        # Without the guard's metadata, the error may be an interceptor's that has the same name as
        # one of the guard's. An earlier attempt may then have been applied.
        declaration = self.declaration
        is_suspect = self.is_known_guarded or bool(declaration and not declaration.transactional)
        return not self.decide(f"confirm-{self.resends}", is_suspect)

    def accepts_doubt(self, failure: BaseException) -> bool:
        """Whether a plain call has asked to be told of an unknown outcome."""
        if self.voids or not failed_with(failure, errors.OutcomeUnknown):
            return False
        # The failure's metadata says what the retry policy was when the attempt ran. Today's policy
        # may have changed in a deploy, and following it would make the replay differ.
        if (metadata := self.note_failure(failure)) and metadata.on_doubt:
            return metadata.on_doubt == "raise"
        return errors.OutcomeUnknown.__name__ in (self.retries.non_retryable_error_types or ())

    def note_operation(self, operation: str) -> None:
        self.operation = operation
        self.run.without_result[self._number] = self.activity, operation

    @property
    def retries(self) -> RetryPolicy:
        return self.input.retry_policy or RetryPolicy()
