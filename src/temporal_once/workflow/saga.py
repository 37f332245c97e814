"""Steps that are undone in reverse if the workflow fails or is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack, overload

from temporalio.exceptions import ActivityError

from temporal_once.errors import (
    InvalidRequest,
    NothingToUndo,
    OperationConflict,
    RequestMismatch,
    Undone,
)
from temporal_once.workflow.executing import NO_ARG, ActivityOptions, execute, failed_with

Result = TypeVar("Result")
Activity = Callable[..., Any] | str


@dataclass
class _Undo:
    activity: Activity
    args: Sequence[Any]
    options: ActivityOptions
    step_returned: bool = False
    ours: bool = True


class Saga:
    """Use it as `async with Saga(...) as saga`. The options are defaults for steps and undos.

    An undo is sent until it is applied or refused: no limit on attempts or total time binds it.
    """

    def __init__(self, **options: Unpack[ActivityOptions]) -> None:
        self._options = options
        self._undos: list[_Undo] = []

    @overload
    async def step(
        self,
        activity: Callable[..., Awaitable[Result]],
        arg: Any = ...,
        *,
        args: Sequence[Any] = ...,
        undo: Activity | None = None,
        undo_arg: Any = ...,
        **options: Unpack[ActivityOptions],
    ) -> Result: ...
    @overload
    async def step(
        self,
        activity: Callable[..., Result],
        arg: Any = ...,
        *,
        args: Sequence[Any] = ...,
        undo: Activity | None = None,
        undo_arg: Any = ...,
        **options: Unpack[ActivityOptions],
    ) -> Result: ...
    @overload
    async def step(
        self,
        activity: str,
        arg: Any = ...,
        *,
        args: Sequence[Any] = ...,
        undo: Activity | None = None,
        undo_arg: Any = ...,
        **options: Unpack[ActivityOptions],
    ) -> Any: ...
    async def step(
        self,
        activity: Activity,
        arg: Any = NO_ARG,
        *,
        args: Sequence[Any] = (),
        undo: Activity | None = None,
        undo_arg: Any = NO_ARG,
        **options: Unpack[ActivityOptions],
    ) -> Any:
        """`execute` an activity. Its undo takes `undo_arg`, or else the step's own arguments."""
        options = self._options | options
        entry = None
        if undo is not None:
            # Before the step: if that is cut off half-way, the undo finds out what it did.
            own = args if arg is NO_ARG else [arg]
            entry = _Undo(undo, own if undo_arg is NO_ARG else [undo_arg], options)
            self._undos.append(entry)
        try:
            result = await _execute(activity, arg, args=args, **options)
        except ActivityError as error:
            # The key belongs to some other request, whose effect is not this saga's to undo.
            if entry and failed_with(error, RequestMismatch, OperationConflict, InvalidRequest):
                entry.ours = False
            raise
        if entry:
            entry.step_returned = True
        return result

    def add_undo(self, undo: Activity, arg: Any, **options: Unpack[ActivityOptions]) -> None:
        """Register the undo of a step taken elsewhere, such as before continue-as-new."""
        self._undos.append(_Undo(undo, [arg], self._options | options))

    def commit(self) -> None:
        """Keep the steps so far, whatever happens next."""
        self._undos.clear()

    async def compensate(self) -> None:
        """Run the undos in reverse. A cancellation is raised only once they are done."""
        undoing = asyncio.create_task(self._undo_all())
        cancellation = None
        while not undoing.done():
            try:
                await asyncio.shield(undoing)
            except asyncio.CancelledError as error:
                cancellation = error
        undoing.result()
        if cancellation:
            raise cancellation

    async def _undo_all(self) -> None:
        failures = []
        while self._undos:
            undo = self._undos.pop()
            if not undo.ours:
                continue
            try:
                await _execute(undo.activity, args=undo.args, **_without_limits(undo.options))
            except ActivityError as error:
                # After a step that returned, "nothing to undo" can only mean that the keys differ.
                nothing = failed_with(error, NothingToUndo) and not undo.step_returned
                if not (nothing or failed_with(error, Undone)):
                    failures.append(error)
        if failures:
            raise failures[0]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        # Continue-as-new is neither of these, and undoes nothing.
        if isinstance(error, Exception | asyncio.CancelledError):
            await self.compensate()


_execute: Callable[..., Awaitable[Any]] = execute


def _without_limits(options: ActivityOptions) -> ActivityOptions:
    unlimited = options.copy()
    total = unlimited.pop("schedule_to_close_timeout", None)
    unlimited["start_to_close_timeout"] = options.get("start_to_close_timeout") or total
    if retries := options.get("retry_policy"):
        unlimited["retry_policy"] = replace(retries, maximum_attempts=0)
    return unlimited
