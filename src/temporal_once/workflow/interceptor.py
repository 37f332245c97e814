"""Extends a plain call of a guarded activity until its outcome is known.

A plain call is one that uses Temporal's own `execute_activity` or its relatives. If its activity
fails with the outcome unknown, the workflow does not hear that failure: it waits while `settle`
asks the provider.
"""

import asyncio
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextvars import Context, copy_context
from typing import Any, ClassVar, NoReturn, cast

from temporalio import workflow
from temporalio.exceptions import CancelledError
from temporalio.worker import (
    ContinueAsNewInput,
    ExecuteWorkflowInput,
    Interceptor,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from temporal_once import _sdk, errors
from temporal_once._guard.declarations.decorators import declaration_of, is_status_query
from temporal_once._guard.declarations.with_steps import StepsDeclaration, steps_of
from temporal_once._protocol import FLAG_ACTIVITY, GIVEN_UP_HEADER, HEADER
from temporal_once.workflow import failures
from temporal_once.workflow.call import Call, Input
from temporal_once.workflow.cancellation import DeferredCancellation, Waiter, cancelled_waiter
from temporal_once.workflow.children import hiding_check, keep_result_of
from temporal_once.workflow.failures import failed_with
from temporal_once.workflow.given_up import Effect
from temporal_once.workflow.run import Declared, Run
from temporal_once.workflow.settling import settle


class WorkflowInterceptor(Interceptor):
    def __init__(
        self,
        activities: Sequence[Callable[..., Any]] = (),
        harmless: Collection[str] = (),
        steps: Mapping[str, StepsDeclaration] | None = None,
    ) -> None:
        """`activities` are the activities of the worker on which the workflows run."""
        listed = (each for each in activities if not is_status_query(each))
        served = {_sdk.activity_name(e): declaration_of(e) or steps_of(e) for e in listed}
        for name, told in (steps or {}).items():
            served[name] = served.get(name) or told
        self._inbound = type("Inbound", (_Inbound,), {"served": served, "harmless": harmless})

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return self._inbound


class _Inbound(WorkflowInboundInterceptor):
    served: ClassVar[Mapping[str | None, Declared | None]]
    harmless: ClassVar[Collection[str]]

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        run = Run.current()
        run.served, run.harmless = self.served, self.harmless
        info = _sdk.workflow_info()
        if GIVEN_UP_HEADER in info.headers:
            run.given_up_calls().inherit(info)
        # A new random seed is the only sign of a reset that workflow code can see.
        workflow.register_random_seed_callback(run.note_reset)
        self.next.init(_Outbound(outbound))
        # The children of an earlier run may still be running, and their signals come to this run.
        if info.continued_run_id:
            run.given_up_calls().listen_to_children()

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        run = Run.current()
        try:
            result = await self.next.execute_workflow(input)
        except (Exception, asyncio.CancelledError, workflow.ContinueAsNewError) as error:
            # Any other exception is a bug, which fails only the workflow task. The run then stays
            # open, and activities started here would not be in the mended code's replay.
            if not isinstance(error, Exception) or workflow.is_failure_exception(error):
                await _before_closing(run)
            raise
        if run.late_result and _sdk.is_run_cancelled():
            run.given_up_calls().offer_to_parent(run.late_result)
        await _before_closing(run)
        return result


async def _before_closing(run: Run) -> None:
    for report in list(run.reports_at_close.values()):
        report()
    if run.given_up is not None:
        await run.given_up.finish_reports()


class _Outbound(WorkflowOutboundInterceptor):
    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        return start(input, self.next.start_activity)

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        return start(input, self.next.start_local_activity)

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        run = Run.current()
        given_up = run.given_up_calls()
        given_up.listen_to_children()
        if given_up:
            input.headers = {**input.headers, **given_up.header()}
        run.note_start(input.id, Effect(f"workflow {input.workflow}", input.task_queue))
        run.children_without_result.append(input.id)
        try:
            child = await self.next.start_child_workflow(input)
        except Exception:
            run.note_end(input.id, may_have_applied=False)
            raise

        def note_end(_: object) -> None:
            run.note_end(input.id, may_have_applied=True)
            report_if_hidden()
            run.hides_child_result.pop(input.id, None)
            if _sdk.has_completed(child) and input.id in run.children_without_result:
                run.children_without_result.remove(input.id)

        def report_if_hidden(is_wanted: bool = True) -> None:
            if workflow.in_workflow() and _sdk.has_completed(child) and is_hidden():
                queue = input.task_queue or workflow.info().task_queue
                given_up.note_lost_result(input.workflow, queue, child, is_wanted=is_wanted)

        keep_result_of(child)
        is_hidden = hiding_check(child, but=note_end, on_cancel=report_if_hidden)
        run.hides_child_result[input.id] = is_hidden
        given_up.adopt(child.first_execution_run_id)
        child.add_done_callback(note_end)
        return child

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        if given_up := Run.current().given_up:
            input.headers = {**input.headers, **given_up.header()}
        self.next.continue_as_new(input)


def start(
    input: Input, next: Callable[[Any], workflow.ActivityHandle[Any]]
) -> workflow.ActivityHandle[Any]:
    # An activity with our header belongs to a call that is being settled already, and the flag
    # activity is the library's own. Neither is a new call by the user's workflow.
    if HEADER in input.headers or input.activity == FLAG_ACTIVITY:
        return next(input)
    abandons = input.cancellation_type is workflow.ActivityCancellationType.ABANDON
    return cast(workflow.ActivityHandle[Any], _Handle(Call(input, next, voids=False), abandons))


class _Handle(asyncio.Future[Any]):
    """Stands in for the SDK's handle, and outlives it if the call has to be settled.

    Done callbacks are attached to the SDK's handle, and not to a task around it. Such a task would
    wake them one turn of the loop later than they woke without the plugin, and older histories
    with parallel branches would no longer replay.
    """

    def __init__(self, call: Call, abandons: bool) -> None:
        super().__init__()
        self._call, self._abandons = call, abandons
        self._context = copy_context()
        self._waiters: list[Waiter] = []
        self._settling: asyncio.Task[Any] | None = None
        self._deferred: DeferredCancellation | None = None
        self._has_seen_first = self._was_awaited = False
        self._is_unread = False
        """Whether its result has come, and counts as unheard until the workflow reads it."""
        self._first = call.send()
        self._first.add_done_callback(lambda _: self._catch_up())

    @property
    def _cancellation(self) -> DeferredCancellation:
        # `cached_property` needs a `__dict__`, which asyncio's `Future` does not show.
        self._deferred = self._deferred or DeferredCancellation()
        return self._deferred

    def __getattr__(self, name: str) -> Any:
        """Pass the rest of a task's interface, such as `get_name`, on to the SDK's handle."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._first, name)

    def __await__(self) -> Generator[Any, None, Any]:
        self._note_reading()
        return super().__await__()

    def done(self) -> bool:
        self._catch_up()
        return super().done()

    def cancelled(self) -> bool:
        self._catch_up()
        return super().cancelled()

    def result(self) -> Any:
        self._note_reading()
        return super().result()

    def exception(self) -> BaseException | None:
        self._catch_up()
        return super().exception()

    def add_done_callback(
        self, fn: Callable[[Any], object], /, *, context: Context | None = None
    ) -> None:
        context = context or copy_context()
        task = asyncio.current_task()
        waiter = Waiter(fn, task.cancelling() if task else 0)
        self._waiters.append(waiter)
        if not (self._was_awaited or super().done()):
            self._was_awaited = True
            self._call.report_at_close_unless_heard()

        def relay(_: object) -> None:
            if not self.done():
                super(_Handle, self).add_done_callback(relay, context=context)
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
                fn(self)

        self._first.add_done_callback(relay, context=context)

    def remove_done_callback(self, fn: Callable[[Any], object], /) -> int:
        count = len(self._waiters)
        self._waiters = [waiter for waiter in self._waiters if waiter.callback != fn]
        return count - len(self._waiters)

    def cancel(self, msg: Any | None = None) -> bool:
        if self.done():
            return self._keeps_result()
        # When the SDK evicts a run from its cache, it cancels its tasks from outside the workflow.
        if workflow.in_workflow():
            self._call.note_cancellation()
            callbacks = [waiter.callback for waiter in self._waiters]
            self._cancellation.note(cancelled_waiter(self._waiters), callbacks)
        if self._abandons:
            return (self._settling or self._first).cancel(msg)
        self._first.cancel(msg)
        self._call.cancel()
        return True

    def _note_reading(self) -> None:
        self._catch_up()
        if self._is_unread:
            self._is_unread = False
            self._call.note_result()

    def _keeps_result(self) -> bool:
        """Hold back a cancellation that comes after the result, but before its task has woken.

        asyncio would raise the cancellation in that task, which would never see the result.
        """
        call = self._call
        if self.cancelled() or not workflow.in_workflow():
            return False
        waiter = cancelled_waiter(self._waiters)
        if not waiter or self.exception():
            return False
        if self._abandons:
            call.note_unheard_result()
            return False
        if not call.decide("keep", bool(call.is_known_guarded or call.declaration)):
            return False
        self._cancellation.note(waiter)
        if not call.cancelled:
            call.cancel()
            self._defer_cancellation()
        return True

    def _catch_up(self) -> None:
        """Once the first activity has ended, finish with its outcome or start to settle it."""
        if self._has_seen_first or not self._first.done():
            return None
        self._has_seen_first = True
        try:
            try:
                result = self._first.result()
            except (Exception, asyncio.CancelledError) as failure:
                if not self._needs_settling(failure):
                    return self._fail(failure)
                self._settling = asyncio.create_task(self._settle(failure), context=self._context)
                self._settling.add_done_callback(self._end_if_never_begun)
            else:
                # If a cancelled activity succeeds all the same, the SDK returns its result and
                # drops the cancellation. For a guarded activity, the next wait raises it instead.
                call = self._call
                is_open = call.cancelled and not call.has_run_closed()
                is_kept = is_open and call.run.decide("cancel", bool(call.declaration))
                self._succeed(result, is_kept)
        except BaseException as error:
            # Only the SDK's eviction of this run raises here. Waiting tasks must end with it.
            self.set_exception(error)

    def _needs_settling(self, failure: BaseException) -> bool:
        call = self._call
        metadata, declaration = call.note_failure(failure), call.declaration
        if call.has_run_closed():
            return False
        if failures.is_definite(failure):
            return not call.is_outcome(failure)
        if call.accepts_doubt(failure) or (failures.is_cancellation(failure) and self._abandons):
            return False
        # A transactional activity that raises was rolled back, so its own error can be believed. A
        # local one is still settled: no event holds its arguments, so only the status activity can
        # tell the workflow which operation to flag.
        has_raised = failures.is_own_error(failure) and not call.is_local
        is_rolled_back = has_raised and bool(declaration and declaration.transactional)
        is_unsent = is_rolled_back or call.never_started(failure)
        is_proved = is_rolled_back or (is_unsent and not call.may_hide_an_attempt())
        if call.run.decide("settle", bool(metadata or (declaration and not is_proved))):
            return True
        is_served_here = call.run.serves_unguarded(call.activity, call.task_queue)
        if is_unsent and not is_served_here:
            call.note_given_up(failure)
        call.report_given_up(failure, is_wanted=is_unsent and bool(declaration))
        return False

    async def _settle(self, failure: BaseException) -> None:
        call = self._call
        try:
            try:
                result = await settle(call, failure)
            except Exception as error:
                was_applied = failed_with(error, errors.ResultUnavailable, errors.Undone)
                was_applied &= not call.has_steps
                if call.cancelled and not was_applied:
                    cancellation = failures.caused_by(error, CancelledError("Cancelled"))
                    return self._fail(
                        failure if failures.is_cancellation(failure) else cancellation
                    )
                self._fail(error)
            else:
                self._succeed(result, call.cancelled)
        except BaseException as error:
            # The call was cancelled with `ABANDON`, or the SDK is evicting this run.
            if isinstance(error, asyncio.CancelledError):
                call.note_last_error(error)
            self._end_with(error)
            # Reading the error keeps asyncio from logging that it was never retrieved.
            _ = self.cancelled() or self.exception()

    def _end_if_never_begun(self, settling: asyncio.Task[Any]) -> None:
        """A task that is cancelled before its first step runs none of its code."""
        if settling.cancelled() and not self.done():
            if workflow.in_workflow():
                self._call.note_last_error(asyncio.CancelledError())
            super().cancel()

    def _succeed(self, result: Any, was_cancelled: bool) -> None:
        self._call.note_result()
        self.set_result(result)
        if was_cancelled:
            self._defer_cancellation()
        elif self._was_awaited and not any(_sdk.resumes_a_task(w.callback) for w in self._waiters):
            # A `gather` reads the result only if it is still waiting.
            self._is_unread = True
            self._call.report_at_close_unless_heard()

    def _defer_cancellation(self) -> None:
        call = self._call
        call.note_late_result()
        if self._cancellation.may_hide_result(self._waiters):
            self._is_unread = not self._waiters
            call.note_unheard_result()
        self._cancellation.deliver_at_next_wait(lambda: call.decide("withdrawn", True))

    def _fail(self, error: BaseException) -> None:
        call = self._call
        metadata = call.note_failure(error)
        call.note_last_error(error)
        if (
            metadata
            and metadata.undoes
            and not call.has_run_closed()
            and call.run.skips_undo(metadata)
        ):
            self.set_result(None)
        else:
            self._end_with(error)

    def _end_with(self, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError):
            super().cancel(*error.args[:1])
        else:
            self.set_exception(error)
