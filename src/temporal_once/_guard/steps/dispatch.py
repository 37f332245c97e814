"""Takes a call of a guarded function from an activity's body, checks it, and makes it a step."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from temporalio.exceptions import CancelledError

from temporal_once._guard.body import Body, awaited_for_this_thread, current
from temporal_once._guard.declarations.decorators import Declaration
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.payloads import Request
from temporal_once._guard.steps.attempt_state import AttemptState
from temporal_once._guard.steps.calling_thread import CallingThread
from temporal_once._guard.steps.step_call import RunBody, StepCalling
from temporal_once._rules.answers import Applied
from temporal_once.errors import (
    Declined,
    InvalidRequest,
    NotSent,
    OperationConflict,
    PluginMissing,
    RequestMismatch,
    ResultUnavailable,
    Undone,
    Voided,
)

MOST_ITEMS = 50_000
# These say that an item has no effect that stands. Any other error may mean that it has one, so it
# is raised: a caller would take it for a failure if it came in the list.
_ITEM_OUTCOMES = (Applied, Declined, NotSent, Voided, Undone)
_MAY_STAND = (OperationConflict, RequestMismatch, ResultUnavailable)


class Dispatcher:
    def __init__(self, state: AttemptState, steps: Mapping[Declaration, GuardedActivity]) -> None:
        self._state, self._steps = state, steps
        self._standing_errors: list[Exception] = []  # Steps raised these, and may have an effect.

    async def call_async(
        self,
        declaration: object,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        guarded = self._admit(declaration)
        if asyncio.get_running_loop() is not self._state.runtime.loop:
            raise InvalidRequest(
                f"{guarded.name} is async, and was called on another event loop than the worker's. "
                "Make the activity async, or the step sync."
            )
        instance, args = _bind(guarded, function, args, keywords)

        async def run_body(body: Body, args: Sequence[Any]) -> Any:
            return await body.run_in_task(function, (*instance, *args), {})

        return await self._call(guarded, args, run_body, _errors_being_handled())

    def call_sync(
        self,
        declaration: object,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        guarded, loop = self._admit(declaration), self._state.runtime.loop
        if _running_loop() is loop:
            raise InvalidRequest(
                f"{guarded.name} is sync, and would block the worker's event loop. Call it through "
                "`asyncio.to_thread`, or make it async."
            )
        (instance, args), thread = _bind(guarded, function, args, keywords), CallingThread(loop)
        handled = _errors_being_handled()

        async def run_body(body: Body, args: Sequence[Any]) -> Any:
            return await thread.run(lambda: body.run_in_thread(lambda: function(*instance, *args)))

        async def call(awaited: Sequence[asyncio.Future[Any]]) -> Any:
            self._state.threads += awaited
            return await self._call(guarded, args, run_body, handled)

        try:
            return thread.serve(call(awaited_for_this_thread()))
        except CancelledError:
            # Temporal's cancellation of a thread is an `Exception`, which a loop would take for
            # this step's failure.
            self._state.require_running()
            raise

    def _admit(self, declaration: Any) -> GuardedActivity:
        state = self._state
        state.has_called = True
        state.require_body_running()
        if (guarded := self._steps.get(declaration)) is None:
            raise PluginMissing(
                f"{declaration.activity_name} is guarded, and is no step of {state.activity}. Add "
                "it to that activity's `with_steps`.",
                non_retryable=True,
            )
        if current.get():
            raise InvalidRequest(
                f"{guarded.name} was called inside another step, which would then have two "
                "effects. Call both from the activity."
            )
        self._refuse_to_compensate(guarded)
        return guarded

    def _refuse_to_compensate(self, guarded: GuardedActivity) -> None:
        """End the attempt if this step would make up for another whose effect may stand."""
        suspects = self._standing_errors if guarded.policy.undoes else _errors_being_handled()
        for error in suspects:
            if error in self._standing_errors and not guarded.policy.is_cheap:
                ending = self._state.end_quietly(f"{guarded.name} followed {error}")
                ending.error = error
                raise ending

    async def _call(
        self,
        guarded: GuardedActivity,
        args: Sequence[Any],
        run_body: RunBody,
        handled: Sequence[BaseException],
    ) -> Any:
        await self._state.require_steps_heard()
        calling = StepCalling(self._state, guarded, run_body, handled)
        try:
            if guarded.declaration.is_batch:
                return await self._call_batch(calling, guarded, args[0])
            [outcome] = await calling.outcomes(await calling.requests([args]))
            if isinstance(outcome, Applied):
                return outcome.result
            raise outcome
        except _MAY_STAND as error:
            self._standing_errors.append(error)
            raise

    async def _call_batch(
        self, calling: StepCalling, guarded: GuardedActivity, items: Sequence[Any]
    ) -> list[Any]:
        requests = await calling.requests([[item] for item in items])
        distinct: dict[str, Request] = {}
        for request in requests:
            first = distinct.setdefault(request.blank.id, request)
            if first is not request and (
                fields := guarded.differing_fields(first.args, request.args)
            ):
                raise RequestMismatch(
                    f"Two items of {guarded.name} have one key and differ in {', '.join(fields)}, "
                    "so no item was sent. Give each effect a key of its own."
                )
        found = await calling.outcomes(list(distinct.values()))
        for outcome in found:
            if not isinstance(outcome, _ITEM_OUTCOMES):
                raise outcome
        outcomes = dict(zip(distinct, found, strict=True))
        return [outcomes[request.blank.id] for request in requests]


def _errors_being_handled() -> list[BaseException]:
    """Return the error whose `except` or `finally` block is running, and those that led to it."""
    found: dict[int, BaseException] = {}
    left = [sys.exception()]
    while left:
        if (error := left.pop()) is not None and id(error) not in found:
            found[id(error)] = error
            left += error.__cause__, error.__context__
            left += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return list(found.values())


def _bind(
    guarded: GuardedActivity,
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return a method's `self`, and then all the other arguments by position."""
    own = int(guarded.is_method)
    if keywords or len(args) != own + len(guarded.parameters.names):
        bound = inspect.signature(function).bind(*args, **keywords)
        bound.apply_defaults()
        args = bound.args
    if guarded.declaration.is_batch:
        return args[:own], [_items_in(args[own], guarded.name)]
    return args[:own], args[own:]


def _items_in(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidRequest(f"{name} is a batch, so it takes a list of items.")
    items = [item for item, _ in zip(given, range(MOST_ITEMS + 1), strict=False)]
    if len(items) > MOST_ITEMS:
        raise InvalidRequest(f"A batch has at most {MOST_ITEMS:,} items. Call {name} with parts.")
    return items


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
