"""Makes one provider call for all the items of a batch that need sending.

Each item goes through the guard in a task of its own, as a lone step would, and their claims share
commits. An item that wins its claim then waits here in place of running a body. No item ever waits
for another caller's lease meanwhile, so two batches that overlap cannot deadlock.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from temporal_once._guard.body import NO_CHECKPOINTS, Body, CurrentOperation, current
from temporal_once._guard.body import current_operation as operation_of_item
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.payloads import error_type
from temporal_once._guard.runtime import logger
from temporal_once._guard.steps.attempt_state import AttemptEnded, AttemptState
from temporal_once._guard.steps.step_items import Item
from temporal_once._rules.answers import Applied, Pending
from temporal_once._rules.references import batch_reference
from temporal_once.errors import ConfigurationError, Declined, NotSent, OutcomeUnknown

# A batch lets the event loop run after this many items. The database then commits their claims
# while Python prepares the next, and the worker's other activities are not held up.
ITEMS_PER_TURN = 32
_ENDINGS = (Applied, Declined, NotSent, Pending)


class _BatchBody(Body):
    """The permission for the one call. It lasts as long as that of each item does."""

    items: Sequence[Body] = ()

    def time_to_start(self) -> float:
        return min(item.start_by for item in self.items) - self.loop.time()


class BatchSend:
    def __init__(
        self,
        state: AttemptState,
        guarded: GuardedActivity,
        run_body: Callable[[Body, Sequence[Any]], Awaitable[Any]],
    ) -> None:
        self._state, self._guarded, self._run_body = state, guarded, run_body
        runtime = state.runtime
        form = guarded.policy.reference_form
        self._reference = batch_reference(form, runtime.chance.getrandbits(128))
        self._body = _BatchBody(
            runtime.loop, guarded.declaration, guarded.in_thread, 0.0, state.is_cancelled
        )
        self._claimed: dict[str, tuple[Item, Body]] = {}  # These are by their references.
        self._undecided = 0  # This many items have neither a claim nor the end of their try.
        self._all_decided, self._has_ended = asyncio.Event(), asyncio.Event()
        self._sending: asyncio.Task[None] | None = None
        self._endings: Mapping[str, Any] = {}
        self._error: BaseException | None = None
        self._is_called_off = False

    async def run(self, items: Sequence[Item]) -> None:
        runtime = self._state.runtime
        self._undecided = len(items)
        trying = runtime.spawn(self._try_all(items))
        self._sending = runtime.spawn(self._send())
        try:
            await asyncio.wait([self._sending, trying])
        except asyncio.CancelledError:
            self._call_off()
            # The next try must not begin beside this one.
            while not (self._state.is_cancelled() or trying.done()):
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([trying])
            raise

    async def _try_all(self, items: Sequence[Item]) -> None:
        tries = []
        for number, item in enumerate(items, 1):
            tries.append(self._state.runtime.loop.create_task(self._try(item)))
            if number % ITEMS_PER_TURN == 0:
                await asyncio.sleep(0)
        await asyncio.gather(*tries, return_exceptions=True)

    def _call_off(self) -> None:
        if not self._is_called_off:
            self._is_called_off = True
            self._body.bar()
            if self._sending and self._body.started and not self._body.in_thread:
                self._sending.cancel()

    async def _try(self, item: Item) -> None:
        item.tries.batch = self._reference
        try:
            await item.try_once(self._join)
        finally:
            if not item.is_claimed:
                self._note_decided()

    def _note_decided(self) -> None:
        self._undecided -= 1
        if not self._undecided:
            self._all_decided.set()

    async def _join(self, item: Item, body: Body) -> Any:
        """Stand in for the item's body. This returns only when the batch's body has ended."""
        reference = operation_of_item().id
        self._claimed[reference] = item, body
        self._note_decided()
        while not self._has_ended.is_set():
            try:
                await self._has_ended.wait()
            except asyncio.CancelledError:
                # The item's lease is over. Its request is the batch's, so the batch must stop.
                if body.started:
                    self._call_off()
        return self._ending_of(reference, body)

    def _ending_of(self, reference: str, body: Body) -> Any:
        if not (body.started and self._body.started):
            body.started = False
            raise NotSent("The batch was not sent.")
        error, disproves = self._error, self._body.disproves
        if isinstance(error, NotSent) and not (disproves and disproves(error)):
            raise NotSent(error.message, next_retry_delay=error.next_retry_delay) from error
        if error:
            # Even a refusal of the whole request may come after the provider has taken some items.
            raise OutcomeUnknown(f"The batch failed with {error_type(error)}.") from error
        ending = self._endings.get(reference)
        if isinstance(ending, Applied):
            return ending.result
        if isinstance(ending, Declined | NotSent):
            raise ending.with_traceback(None)
        raise OutcomeUnknown("The batch gave no outcome for this item.")

    async def _send(self) -> None:
        try:
            await self._all_decided.wait()
            if self._claimed:
                await self._state.require_call_open()
                await self._run_for(self._start_items())
        except (Exception, asyncio.CancelledError, AttemptEnded) as error:
            self._error = error
            if self._body.started and not isinstance(error, NotSent):
                name, kind = self._guarded.name, error_type(error)
                logger.warning("The batch %s %s is in doubt: %s", name, self._reference, kind)
        finally:
            self._has_ended.set()

    def _start_items(self) -> dict[str, Any]:
        """Return the items whose claims still permit a send, by their references."""
        items, bodies = {}, []
        for reference, (item, body) in self._claimed.items():
            with suppress(NotSent):
                body.start()
                body.executor_work = self._body.executor_work
                items[reference] = item.request.args[0]
                bodies.append(body)
        self._body.items = bodies
        return items

    async def _run_for(self, items: dict[str, Any]) -> None:
        if not items or self._state.ending:
            return

        async def checkpoint(name: str, value: Any) -> NoReturn:
            raise ConfigurationError("A batch cannot store checkpoints.")

        current.set(CurrentOperation(self._reference, NO_CHECKPOINTS, None, self._body, checkpoint))
        with self._state.sending():
            endings = await self._run_body(self._body, [items])
        if not (
            isinstance(endings, Mapping)
            and endings.keys() <= self._claimed.keys()
            and all(isinstance(ending, _ENDINGS) for ending in endings.values())
        ):
            logger.error(
                "%s must return a dict with Applied, Declined or NotSent for the references that "
                "it was given.",
                self._guarded.name,
            )
            raise TypeError("The batch's function returned something else than its outcomes.")
        self._endings = endings
