"""Runs one call of a step or a batch, and waits until each of its operations has an outcome."""

import asyncio
import math
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from temporal_once._guard.body import Body
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.outcomes import Held
from temporal_once._guard.payloads import Request, error_type
from temporal_once._guard.runtime import logger
from temporal_once._guard.steps.attempt_state import AttemptState
from temporal_once._guard.steps.batch_send import ITEMS_PER_TURN, BatchSend
from temporal_once._guard.steps.fixed_arguments import FixedArguments
from temporal_once._guard.steps.step_items import Item
from temporal_once._protocol import GivenUp
from temporal_once._rules.answers import Applied
from temporal_once.errors import Declined, InvalidRequest, NotSent, StoreUnavailable, Voided

# Runs the user's function with these arguments, in the caller's task or thread.
RunBody = Callable[[Body, Sequence[Any]], Awaitable[Any]]
_PAUSE_WHEN_HELD = 30.0
_REPLAY_TAKES = 1.0  # A step that sends nothing, and takes more seconds per item, has waited.
T = TypeVar("T")


class StepCalling:
    def __init__(
        self,
        state: AttemptState,
        guarded: GuardedActivity,
        run_body: RunBody,
        handled: Sequence[BaseException] = (),
    ) -> None:
        """`handled` has the errors that the caller's code was handling when it called the step."""
        self._state, self._guarded, self._run_function = state, guarded, run_body
        self._handled, self._called_at = handled, state.runtime.loop.time()
        self._cancellation: asyncio.CancelledError | None = None
        self._flags = GivenUp()
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancellations = task, task.cancelling()

    async def requests(self, calls: Sequence[Sequence[Any]]) -> list[Request]:
        """Build a request from each list of arguments, waiting for the codec if that is down."""
        state, guarded = self._state, self._guarded
        origin, payloads = state.attempt.origin, state.runtime.payloads
        # No `await` may come between two items here, or the caller could change the later ones.
        fixed: list[FixedArguments] = []
        with self._naming_the_item(fixed):
            for args in calls:
                fixed.append(FixedArguments.of(payloads, guarded, origin, args))

        async def build_all() -> list[Request]:
            await state.guard.require_scope(origin)
            requests: list[Request] = []
            with self._naming_the_item(requests):
                for each in fixed:
                    requests.append(await each.request(payloads, guarded, origin, state.call_id))
                    if len(requests) % ITEMS_PER_TURN == 0:
                        await asyncio.sleep(0)
            return requests

        with state.waiting():
            return await self._patiently(build_all)

    @contextmanager
    def _naming_the_item(self, accepted: Sized) -> Iterator[None]:
        """Add to a batch's `InvalidRequest` that it is about the item after those `accepted`."""
        try:
            yield
        except InvalidRequest as error:
            if not self._guarded.declaration.is_batch:
                raise
            raise InvalidRequest(
                f"No item was sent, because of the one at index {len(accepted)}. {error.message}"
            ) from error.__cause__

    async def outcomes(self, requests: Sequence[Request]) -> list[Applied[Any] | Exception]:
        """Return each request's outcome. The requests must have different keys."""
        state, guarded = self._state, self._guarded
        self._flags = flags = state.given_up.before(guarded, requests, state.call_id, self._handled)
        # A batch flags once for all its items, which would otherwise fight over the same records.
        per_item = GivenUp((), flags.runs) if guarded.declaration.is_batch else flags
        items = [Item(state, request, per_item) for request in requests]
        began, applied = state.given_up.note_start(guarded), []
        state.unsettled += 1
        try:
            with state.waiting():
                await self._until_known(items)
                applied = [item.id for item in items if isinstance(item.outcome, Applied)]
                if given_up := [(item.request, item.outcome) for item in items if item.is_given_up]:
                    give_up = partial(
                        state.given_up.give_up, guarded, given_up, state.call_id, began
                    )
                    await self._patiently(give_up)
        finally:
            has_sent = self in state.under_way
            state.under_way.discard(self)
            state.given_up.note_end(guarded, applied, flags)
        state.unsettled -= 1
        state.latest_applied.extend(applied)
        if self._cancellation:
            if all(i.is_given_up or isinstance(i.outcome, Declined | Voided) for i in items):
                raise self._cancellation
            took = state.runtime.loop.time() - self._called_at
            is_news = has_sent or took > _REPLAY_TAKES * len(items)
            state.runtime.loop.call_soon(self._cancel_again, is_news)
        return [item.outcome for item in items if item.outcome is not None]

    def _cancel_again(self, is_news: bool) -> None:
        """Raise a cancellation that was held back, unless its sender has withdrawn it meanwhile.

        A sender that has not withdrawn it never gets the step's result. A retry would hear it in
        time, unless it was only a replay: a task group would then cancel it in every attempt.
        """
        if self._task.cancelling() > self._earlier_cancellations:
            self._state.has_missed_result |= is_news
            if not self._task.done():
                self._task.uncancel()
                self._task.cancel()

    async def _until_known(self, items: Sequence[Item]) -> None:
        state, pauses, is_first = self._state, self._state.runtime.pauses(), True
        while items := [item for item in items if item.outcome is None]:
            for item in items if self._cancellation else ():
                item.tries.may_send, item.tries.must_read = False, True
            try:
                with self._shielded():
                    if not is_first:
                        await self._pause(items, next(pauses))
                    is_first = False
                    state.require_body_running()
                    state.passes += 1
                    try:
                        await self._try_once(items)
                    finally:
                        state.passes -= 1
            except asyncio.CancelledError as cancellation:
                self._note_cancellation(cancellation)

    def _note_cancellation(self, cancellation: asyncio.CancelledError) -> None:
        """Hold back a cancellation by the activity's own code, such as `asyncio.timeout`.

        That code would take it to mean that nothing was applied. So the step only stops sending.
        """
        state = self._state
        if state.has_body_ended:  # A task that the body left behind must not hear of a timeout.
            state.require_body_running()
        if state.is_cancelled():
            state.end_quietly("it was cancelled.")
            raise cancellation
        self._cancellation = cancellation

    def _shielded(self) -> AbstractContextManager[object]:
        """Keep a cancellation that is being held back from striking again.

        An anyio cancel scope, such as a pydantic-ai tool's timeout, cancels every `await` inside
        it. The step could then never ask the provider, and would spin until the attempt's timeout.
        """
        anyio = sys.modules.get("anyio") if self._cancellation else None
        if anyio and anyio.current_effective_deadline() == -math.inf:  # Such a scope has struck.
            shield: AbstractContextManager[object] = anyio.CancelScope(shield=True)
            return shield
        return nullcontext()

    async def _pause(self, items: Sequence[Item], backoff: float) -> None:
        turns = (item.tries.next_turn_in for item in items)
        pauses = [item.tries.pause for item in items if item.tries.pause is not None]
        soonest = min((turn for turn in turns if turn is not None), default=math.inf)
        self._state.require_body_running()
        await self._state.pause(min(backoff, soonest), min(pauses, default=0.0))

    async def _try_once(self, items: Sequence[Item]) -> None:
        if not self._guarded.declaration.is_batch:
            return await items[0].try_once(self._perform)
        if self._flags.calls and not self._cancellation:
            try:
                await self._state.guard.flagging.before_batch(
                    self._guarded,
                    {item.id for item in items},
                    self._state.call_id,
                    self._flags,
                    items[0].tries,
                )
            except Voided:
                # A person has stopped the batch. Each item finds that out for itself, and is voided
                # only if it was not applied.
                for item in items:
                    item.flag_by_itself(self._flags)
            except Exception as error:
                self._note_trouble(error)
                items[0].tries.pause = _PAUSE_WHEN_HELD
                return None
        return await BatchSend(self._state, self._guarded, self._run_body).run(items)

    async def _perform(self, item: Item, body: Body) -> Any:
        await self._state.require_call_open()
        if self._state.ending:
            raise NotSent("The attempt has ended.")
        with self._state.sending():
            return await self._run_body(body, item.request.args)

    def _run_body(self, body: Body, args: Sequence[Any]) -> Awaitable[Any]:
        self._state.under_way.add(self)
        return self._run_function(body, args)

    async def _patiently(self, work: Callable[[], Awaitable[T]]) -> T:
        """Repeat the guard's own work until it succeeds. Its errors say nothing of the step."""
        state, pauses, is_first = self._state, self._state.runtime.pauses(), True
        while True:
            try:
                with self._shielded():
                    if not is_first:
                        await state.pause(next(pauses))
                    is_first = False
                    return await work()
            except asyncio.CancelledError as cancellation:
                self._note_cancellation(cancellation)
            except InvalidRequest:
                raise
            except Exception as error:
                self._note_trouble(error)

    def _note_trouble(self, error: Exception) -> None:
        if not isinstance(error, Held | StoreUnavailable):
            logger.warning("The guard of %s failed with %s", self._guarded.name, error_type(error))
