"""Claims an operation, runs its body under the lease, and records how it ended."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from temporalio.exceptions import CancelledError

from temporal_once import _sdk
from temporal_once._guard.attempt import Attempt
from temporal_once._guard.body import NO_CHECKPOINTS, Body, CurrentOperation, current, followed
from temporal_once._guard.payloads import Request, error_type
from temporal_once._guard.runtime import Runtime, logger
from temporal_once._rules.operations import lost_commits, sending
from temporal_once._rules.operations.callers import reference_of
from temporal_once._rules.operations.record import Change, Record
from temporal_once._rules.operations.sending import Outcome, OutcomeKind
from temporal_once._rules.states import APPLIED, State
from temporal_once._store.store_interface import Lost, Vanished, is_unstorable, reread, update
from temporal_once.errors import InvalidRequest, NotSent, OutcomeUnknown, StoreUnavailable

# For how many seconds a worker keeps trying to store an outcome while the store or the codec is
# down. After that it drops the outcome, and a status query or a person must settle the operation.
_OUTCOME_PATIENCE = 3600.0
_HARMLESS = frozenset({OutcomeKind.NOT_SENT, OutcomeKind.DECLINED})


class Sent(Struct):
    """The record after an attempt, and what its body returned or raised."""

    record: Record
    result: Any
    error: BaseException | None
    stored: bool = False  # True if the record holds this attempt's result, and not another's.
    harmless: bool = False  # True if this attempt certainly had no effect.


def claim_for(runtime: Runtime, request: Request, attempt: Attempt, record: Record) -> Change:
    """Build the change that claims the record for this attempt, with a new lease token."""
    detail = {
        "workflow_id": attempt.origin.workflow_id,
        "run_id": attempt.run_id,
        "attempt": attempt.number,
    }
    token = runtime.chance.getrandbits(63)
    policy, payloads = request.guarded.policy, request.payloads_for(record)
    call, batch = attempt.call_id, attempt.step.batch if attempt.step else ""
    return sending.claim(record, policy, token, request.blank, detail, payloads, call, batch)


def is_refusal(request: Request, error: BaseException | None) -> bool:
    return request.guarded.declaration.is_refusal(error)


class Sender:
    """Performs one send under a lease.

    For a resend, `stop_by` is the time on the event loop's clock at which the body is cancelled,
    because the provider might no longer dedupe a later request.
    """

    def __init__(
        self, runtime: Runtime, request: Request, attempt: Attempt, stop_by: float = math.inf
    ) -> None:
        self._runtime, self._request, self._attempt = runtime, request, attempt
        self._loop, self._policy, self._stop_by = runtime.loop, request.guarded.policy, stop_by
        self._expires = -math.inf
        self._running = self._renewing = self._interrupted = self._overran = False
        # An item of a batch only waits, in a task, for the batch's one body.
        in_thread = request.guarded.in_thread and not self._policy.is_batch
        self.body = Body(
            self._loop, request.guarded.declaration, in_thread, 0.0, attempt.is_cancelled
        )

    async def send(self, record: Record) -> Sent | Record:
        """Claim the record and run the body. If the claim is lost, return the newer record."""
        runtime = self._runtime
        checkpoints = NO_CHECKPOINTS
        if record.checkpoints:
            checkpoints = await runtime.payloads.checkpoints(record)
        claim = claim_for(runtime, self._request, self._attempt, record)
        self._claimed = self._record = claim.record
        # The lease is timed from before the claim is written, so that it expires in this worker no
        # later than it does in the database.
        self._extend(self._loop.time())
        restore_detector = runtime.restore_detector
        known_gap = restore_detector.status.gap_ended_at
        try:
            while not (written := await runtime.store.write(claim)):
                record = (
                    written.record
                    if isinstance(written, Lost)
                    else await reread(runtime.store, record)
                )
                if not sending.holds(record, self._claimed.owner):
                    return record
                # The claim did commit, but its acknowledgement was lost. Reading it back does not
                # prove that it has been replicated, so commit once more before sending.
                claim = sending.extend_lease(record, self._policy)
            self._record = claim.record
            if restore_detector.is_behind():
                await restore_detector.catch_up()
            # If lost commits came to light during the claim, they may include an earlier send. Give
            # the claim up, so that the attempt loop asks the provider first.
            if restore_detector.status.gap_ended_at != known_gap and not claim.record.doubt:
                await runtime.store.write(lost_commits.overtaken_claim(claim.record, self._policy))
                return await reread(runtime.store, claim.record)
            restore_detector.acknowledged(claim.record, self._policy, self._loop.time())
        except (StoreUnavailable, asyncio.CancelledError) as error:
            if is_unstorable(error) and (claim.reference or not record.revision):
                raise InvalidRequest(str(error.args[0])) from None
            runtime.spawn(self._give_back())
            raise
        return await self._run(checkpoints)

    async def _run(self, checkpoints: Mapping[str, Any]) -> Sent:
        body = self.body
        operation = CurrentOperation(
            reference_of(self._claimed), checkpoints, self._request.original, body, self._checkpoint
        )
        self._task, self._running = asyncio.current_task(self._loop), True
        self._runtime.hold(self)
        cut_off = (
            None
            if self._stop_by == math.inf
            else self._loop.call_at(self._stop_by, self._interrupt)
        )
        result = error = None
        token = current.set(operation)
        try:
            result = await self._attempt.invoke(self._request.args)
        except GeneratorExit:
            raise
        except BaseException as raised:
            error = raised
        current.reset(token)
        body.bar()
        cancellation = self._cancellation(error) if error or self._interrupted else None
        if error and body.in_thread and body.started:
            if not body.thread_outcome.done():
                self._runtime.spawn(self._outlast_thread())
                raise error
            result, error = body.thread_outcome.result()
        if body.executor_work.is_running():
            # This task may move on to other work, which a lost lease must not cancel.
            self._task = None
            outlasting = self._runtime.spawn(self._outlast_executor_work(result, error))
            if cancellation:
                raise cancellation
            return await self._while_work_runs(outlasting, error)
        if error and (body.executor_work.was_unheard or (body.disproves and body.disproves(error))):
            error = self._as_doubt(error)
        self._stop()
        if cut_off:
            cut_off.cancel()
        sent: Sent | None
        try:
            sent = await self._record_outcome(result, error)
        except asyncio.CancelledError:
            self._runtime.spawn(self._record_patiently(result, error))
            raise
        except StoreUnavailable:
            sent = None
        sent = sent or await self._outlast_outage(result, error)
        if cancellation:
            raise cancellation
        return sent

    def _cancellation(self, error: BaseException | None) -> BaseException | None:
        """Return the error if it must reach Temporal unchanged, or else None.

        Such errors are a cancellation from outside the guard, and anything that is not an
        `Exception`. A cancellation that only `_interrupt` asked for is an ordinary unknown outcome.
        """
        if self._interrupted:
            ours_alone = self.body.in_thread or (self._task and self._task.uncancel() == 0)
            if ours_alone:
                return None
        if isinstance(error, CancelledError):
            return error if self._attempt.is_cancelled() else None
        return None if isinstance(error, Exception) else error

    async def _outlast_thread(self) -> None:
        """Wait for a sync body that has outlived its attempt, and then record its outcome.

        The thread may still send, so its lease is renewed until it ends.
        """
        result, error = await asyncio.wrap_future(self.body.thread_outcome)
        self._stop()
        await self._record_patiently(result, error)

    async def _outlast_executor_work(self, result: Any, error: BaseException | None) -> Sent | None:
        """Keep the lease until the threads of an ended async body stop, then record the outcome."""
        await self.body.executor_work.wait()
        self._stop()
        if error or not self._result_may_stand():
            result, error = None, self._as_doubt(error)
        return await self._record_patiently(result, error)

    async def _while_work_runs(
        self, outlasting: asyncio.Task[Sent | None], error: BaseException | None
    ) -> Sent:
        """Answer for a body whose threads still run. Wait for them only if its result may count."""
        if error is None and self._result_may_stand():
            left = max(self._attempt.deadline - self._loop.time(), 0)
            await asyncio.wait([outlasting], timeout=None if left == math.inf else left)
        sent = outlasting.result() if outlasting.done() else None
        return sent or Sent(self._record, None, self._as_doubt(error))

    def _result_may_stand(self) -> bool:
        """Whether to believe the result of a body that returned before its threads had ended.

        The body may have given up on a thread and returned a fallback value, so the provider is
        asked instead if there is a status query. With no query, the result is believed unless a
        thread was abandoned or failed. Otherwise harmless background work, such as uploading a log,
        would open a review for every call.
        """
        return not (self._policy.has_query or self.body.executor_work.was_unheard)

    def _as_doubt(self, error: BaseException | None) -> BaseException:
        """Replace a result, a refusal or `NotSent` with `OutcomeUnknown`. Keep any other error.

        A refusal is not kept even as the cause, because a workflow would find it there and believe
        that nothing was applied.
        """
        if error and not (isinstance(error, NotSent) or is_refusal(self._request, error)):
            return error
        ending = f"raised {error_type(error)}" if error else "returned"
        return OutcomeUnknown(
            f"The body {ending}, but a thread or another request of its attempt may have had the "
            "effect."
        )

    def _stop(self) -> None:
        self._running = False
        self.body.executor_work.is_closed = True
        now = self._loop.time()
        self._overran = now > self._expires or now > self._stop_by
        self._runtime.release(self)

    async def _outlast_outage(self, result: Any, error: BaseException | None) -> Sent:
        """Keep trying to record the outcome, in a background task that can outlive the attempt.

        The attempt does not wait for a record that a restore has lost. Only another call can store
        that again, which may have to be this one's own retry.
        """
        has_vanished = self._loop.create_future()
        recording = self._runtime.spawn(self._record_patiently(result, error, has_vanished))
        if not self._attempt.is_cancelled():
            step = self._attempt.step
            left = (step.waits_until if step else self._attempt.deadline) - self._loop.time()
            await asyncio.wait(
                [recording, has_vanished], timeout=max(left, 0), return_when=asyncio.FIRST_COMPLETED
            )
        sent: Sent | None = recording.result() if recording.done() else None
        return sent or Sent(self._claimed, result, error)

    async def _record_patiently(
        self,
        result: Any,
        error: BaseException | None,
        has_vanished: asyncio.Future[None] | None = None,
    ) -> Sent | None:
        give_up = self._loop.time() + _OUTCOME_PATIENCE
        pauses = self._runtime.pauses()
        while self._loop.time() < give_up:
            try:
                return await self._record_outcome(result, error)
            except StoreUnavailable as outage:
                logger.warning("Cannot record operation %s: %s", self._claimed.id, outage.message)
                if isinstance(outage, Vanished) and has_vanished and not has_vanished.done():
                    has_vanished.set_result(None)
                if outage.non_retryable:
                    break
            await asyncio.sleep(next(pauses))
        return None

    async def _record_outcome(self, result: Any, error: BaseException | None) -> Sent:
        runtime, claimed, record = self._runtime, self._claimed, self._record
        guarded = self._request.guarded
        if error is None:
            outcome = await runtime.payloads.success(record, result)
        elif isinstance(error, NotSent) or not self.body.started:
            outcome = Outcome(OutcomeKind.NOT_SENT, detail={"error": error_type(error)})
        elif _sdk.completes_async(error) and (handoff := self._attempt.async_completion):
            left = max(self._attempt.deadline - self._loop.time(), 0)
            outcome = Outcome(OutcomeKind.UNKNOWN, handoff=handoff(), runs_for=left)
        elif is_refusal(self._request, error):
            outcome = await runtime.payloads.refusal(record, error)
        else:
            outcome = Outcome(OutcomeKind.UNKNOWN, detail={"error": error_type(error)})
        now = self._loop.time()
        if error is None and (now >= self._attempt.deadline or self._attempt.is_cancelled()):
            outcome = replace(outcome, untold=True)
        # The rules must know the database's current time, to tell whether the body ran past the
        # provider's dedupe window. Only a fresh snapshot has that time.
        if self._overran:
            outcome, record = replace(outcome, overran=True), await reread(runtime.store, record)
        while True:
            if error is None and record.state in APPLIED:
                comparison = await runtime.payloads.compare_with_stored(guarded, record, outcome)
                outcome = replace(outcome, comparison=comparison)
            change = sending.finish(record, self._policy, claimed, outcome)
            if change is None or await runtime.store.write(change):
                break
            # The write may have failed because a restore lost the claim. Check for that now,
            # since further writes to the record would hide the loss.
            await runtime.restore_detector.catch_up()
            record = await reread(runtime.store, record)
        if change is not None:
            record = change.record
            runtime.restore_detector.acknowledged(record, self._policy, now)
            if record.state is State.IN_DOUBT and not outcome.handoff:
                if runtime.metrics.is_on:
                    runtime.metrics.doubt(record.name)
                if not self._policy.is_batch:  # A batch logs one line for all its items.
                    logger.warning("Operation %s %s is in doubt", record.name, record.id)
        stored = error is None and record.owner == claimed.owner
        return Sent(record, result, error, stored, outcome.kind in _HARMLESS)

    async def _give_back(self) -> None:
        """Release a claim whose write raised an error, in case it committed all the same.

        The body never ran. If the claim were left to expire, the operation would be in doubt.
        """
        store, claimed = self._runtime.store, self._claimed
        for pause in self._runtime.pauses():
            await asyncio.sleep(pause)
            if self._loop.time() > self._expires:
                return
            try:
                record = await store.read(claimed.id)
                if record and record.revision >= claimed.revision:
                    if sending.holds(record, claimed.owner):
                        self._record = record
                        await self._record_outcome(None, NotSent())
                    return
            except StoreUnavailable:
                continue

    async def _checkpoint(self, name: str, value: Any) -> Any:
        # The store and the codec may use executors too. Their work must not count as the body's.
        token = followed.set(None)
        try:
            return await self._store_checkpoint(name, value)
        finally:
            followed.reset(token)

    async def _store_checkpoint(self, name: str, value: Any) -> Any:
        payloads, claimed = self._runtime.payloads, self._claimed
        serialized = await payloads.checkpoint(claimed, value)
        asked_at, renewed = self._loop.time(), False

        def store(record: Record) -> Change | None:
            nonlocal renewed
            change = sending.checkpoint(record, self._policy, claimed, name, serialized)
            renewed = change is not None
            return change

        self._record = record = await update(self._runtime.store, self._record, store)
        if renewed:
            self._extend(asked_at)
            return await payloads.value(record, serialized.blob or serialized.inline)
        return await payloads.value(record, sending.checkpoints(record)[name])

    def _extend(self, asked_at: float) -> None:
        """Extend the lease as this worker sees it, from the time at which it asked the store."""
        self._expires = max(self._expires, asked_at + self._policy.lease)
        self.body.start_by = min(self._expires, self._attempt.deadline, self._stop_by)

    def renew_if_due(self, now: float, tick: float) -> None:
        """Renew the lease once a quarter of it has passed.

        If the lease would expire before the next call, `tick` seconds from now, cancel the body.
        """
        left = self._expires - now
        if left <= tick:
            self._interrupt()
        if left <= self._policy.lease * 0.75 and not self._renewing:
            self._renewing = True
            self._runtime.spawn(self._renew())

    async def _renew(self) -> None:
        def renew(record: Record) -> Change | None:
            return sending.renew(record, self._policy, self._claimed) if self._running else None

        asked_at = self._loop.time()
        try:
            record = await update(self._runtime.store, self._record, renew)
        except StoreUnavailable as outage:
            logger.warning("Cannot renew operation %s: %s", self._claimed.id, outage.message)
            return
        finally:
            self._renewing = False
        if not self._running:
            return
        self._record = record
        if sending.holds(record, self._claimed.owner):
            self._extend(asked_at)
        else:
            self._interrupt()

    def _interrupt(self) -> None:
        """Cancel the body, because its lease or the time allowed for its resend is over."""
        if not self._running or self._interrupted:
            return
        self._interrupted = True
        self.body.bar()
        self.body.executor_work.cancel()
        logger.warning("Cancelling operation %s: its lease has ended", self._claimed.id)
        if self.body.in_thread:
            self._attempt.interrupt_thread()
        elif self._task:
            self._task.cancel()
