"""The guard: decides, for each attempt, whether to send, wait or replay."""

import asyncio
import math
import random
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from temporal_once import errors
from temporal_once._guard import undo
from temporal_once._guard.activity import GuardedActivity, keys_agree
from temporal_once._guard.call import Call, Replay, Request
from temporal_once._guard.metrics import Metrics
from temporal_once._guard.payloads import TEMPORAL_PAYLOAD_LIMIT, Payloads, error_type
from temporal_once._guard.reconcile import Standing, reconcile
from temporal_once._guard.runtime import Runtime
from temporal_once._guard.sender import Sender, Sent
from temporal_once._guard.transactional import transact
from temporal_once._rules import closing, proof, sending
from temporal_once._rules.proof import AnswerKind
from temporal_once._rules.record import Record
from temporal_once._rules.states import APPLIED, REFUSED, UNANSWERED, State
from temporal_once._store.protocol import Store, reread, update
from temporal_once._store.serialization import Origin

DEFAULT_LEASE = timedelta(seconds=30)
# An attempt that stops waiting this much early can still tell Temporal why.
_TIME_TO_REPORT = 0.25
# After this many repeats in a row, as when a batch is run again, the next call is likely one too.
REPEATS_TO_READ_FIRST = 16
_MAY_BE_SENT = UNANSWERED | {State.OPEN}


class Guard:
    def __init__(
        self,
        store: Store,
        converter: DataConverter,
        *,
        lease: timedelta = DEFAULT_LEASE,
        shares_with: Collection[str] = (),
        max_result_bytes: int = TEMPORAL_PAYLOAD_LIMIT,
        metrics: Metrics | None = None,
        chance: random.Random | None = None,
    ) -> None:
        self._store = store
        self._payloads = Payloads(store, converter, max_result_bytes)
        self._metrics = metrics or Metrics()
        # A generator of its own: user code that seeds the global one would repeat lease tokens.
        self.runtime = Runtime(
            store, self._payloads, self._metrics, lease.total_seconds(), chance or random.Random()
        )
        self._shares_with = frozenset(shares_with)
        self._guarded_since: dict[str, float] = {}
        self._repeats_in_a_row = 0

    async def declare(self, guarded_activities: Sequence[GuardedActivity]) -> None:
        """Check the operations against the store's memory of them. Call it before `run`."""
        for guarded in guarded_activities:
            if guarded.declaration.transactional:
                # Connects to nothing, but refuses a store that could not serve the activity.
                self._store.transaction(sync=guarded.in_thread, deadline=0, is_cancelled=bool)
        known = await self._store.declare([guarded.definition for guarded in guarded_activities])
        self.runtime.loop = asyncio.get_running_loop()
        now = self.runtime.loop.time()
        for guarded in guarded_activities:
            first = known[guarded.name]
            fields = guarded.key_fields
            if fields and first.key_fields and not keys_agree(fields, first.key_fields):
                raise errors.ConfigurationError(
                    f"{guarded.name!r} is keyed on {first.key_fields} in this database, and "
                    f"{fields} would let its stored operations run again. Restore the key, or "
                    "give the activity a new `name=` once no workflow can repeat the old ones."
                )
            self._guarded_since[guarded.name] = now - first.guarded_for

    async def close(self) -> None:
        await self.runtime.close()

    async def run(self, guarded: GuardedActivity, call: Call) -> Any:
        """Run one attempt. Returns what the body returned, or a `Replay` of the stored result."""
        try:
            request = await self._payloads.request(guarded, call.origin, call.args)
            if guarded.original:
                result = await self._run_undo(request, guarded.original, call)
            else:
                result = await self._run(request, call)
        except BaseException as error:
            self._metrics.call(guarded.name, _outcome_label(error))
            raise
        self._metrics.call(guarded.name, "replayed" if type(result) is Replay else "succeeded")
        return result

    async def _run(self, request: Request, call: Call) -> Any:
        guarded = request.guarded
        record = request.blank  # a first call bets that there is no record, and so needs no read
        if call.attempt > 1:
            record = await self._read_or_adopt(request, call.age)
        elif self._repeats_in_a_row >= REPEATS_TO_READ_FIRST:
            record = await self._store.read(record.id) or record
            if not record.revision:
                self._repeats_in_a_row = 0
        while True:
            stop_by = math.inf
            if record.revision and not _is_identical(request, record):
                await self._require_match(request, record)
            if record.state in UNANSWERED:
                standing = await self._await_answer(guarded, record, call, may_send=True)
                record, stop_by = standing.record, standing.resend_until or math.inf
            if record.state not in _MAY_BE_SENT:
                self._repeats_in_a_row += 1
                return await self._replay(guarded, record)
            if guarded.declaration.transactional:
                sent = await transact(self.runtime, request, call, record)
            else:
                sent = await Sender(self.runtime, request, call, stop_by).send(record)
            if isinstance(sent, Sent):
                self._repeats_in_a_row = 0
                record = sent.record
                if sent.stored and self._has_result(record):
                    self._metrics.result(record.name, record.result_size)
                    return sent.result
                return await self._respond(guarded, call, sent)
            record = sent

    async def _run_undo(self, request: Request, original: GuardedActivity, call: Call) -> Any:
        record = await self._close_original(request, original)
        if record.state in UNANSWERED:
            record = (await self._await_answer(original, record, call, may_send=False)).record
        await self._admit_undo(request, original, record)
        try:
            result = await self._run(request, call)
        except ApplicationError as error:
            if error.non_retryable:
                await undo.follow(self.runtime, original.policy, record)
            raise
        await undo.follow(self.runtime, original.policy, record)
        return result

    async def check(
        self,
        guarded: GuardedActivity,
        origin: Origin,
        args: Sequence[Any],
        *,
        may_send: bool,
        age: float = 0.0,
    ) -> Replay | Standing:
        """Ask once, for a workflow that waits between asks itself.

        Returns the result, raises a definite failure, or says where things stand. Without
        `may_send`, an operation that was not applied is voided. `age` is that of the last send.
        """
        request = await self._payloads.request(guarded, origin, args, typed=False)
        original, undone = guarded.original, None
        if original:
            undone = await self._close_original(request, original)
            standing = await reconcile(self.runtime, original, undone, may_send=False)
            if standing.must_wait:
                return standing
            await self._admit_undo(request, original, standing.record)
        record = await self._read_or_adopt(request, age)
        while True:
            await self._require_match(request, record)
            if record.state in UNANSWERED:
                standing = await reconcile(self.runtime, guarded, record, may_send=may_send)
                record = standing.record
                if record.state in UNANSWERED:
                    return standing
            if record.state is not State.OPEN:
                break
            if may_send:
                return Standing(record)
            void = closing.void(
                record, guarded.policy, "out of attempts", request.payloads_for(record)
            )
            record = (
                void.record
                if void and await self._store.write(void)
                else await reread(self._store, record)
            )
        if original and undone:
            await undo.follow(self.runtime, original.policy, undone)
        return await self._replay(guarded, record)

    async def _close_original(self, request: Request, original: GuardedActivity) -> Record:
        record = await reread(self._store, undo.blank_original(request, original))
        self._require_scope(request, record)
        return await undo.close_original(self.runtime, request, original.policy, record)

    async def _admit_undo(
        self, request: Request, original: GuardedActivity, record: Record
    ) -> None:
        undo.require_effect(record)
        if record.state is State.UNDONE:
            own = await self._store.read(request.blank.id)
            if own is None or own.state is not State.SUCCEEDED:  # purged, or done by a person
                raise errors.Undone(f"{record.name} {record.id} has been undone already.")
        request.original = await self._payloads.original(original, record)

    async def _read_or_adopt(self, request: Request, age: float) -> Record:
        record = await reread(self._store, request.blank)
        # Two ages, each on one clock, so that skew between Temporal and the database cannot matter.
        guarded_for = self.runtime.loop.time() - self._guarded_since[record.name]
        if record.revision or age <= guarded_for:
            return record
        policy, payloads = request.guarded.policy, request.payloads_for(record)
        return await update(
            self._store,
            record,
            lambda r: None if r.revision else sending.adopt(r, policy, payloads),
        )

    async def _require_match(self, request: Request, record: Record) -> None:
        self._require_scope(request, record)
        await self._payloads.require_same_meaning(request, record)

    def _require_scope(self, request: Request, record: Record) -> None:
        if (
            record.namespace != request.blank.namespace
            and record.namespace not in self._shares_with
        ):
            raise errors.OperationConflict(
                f"{record.name} {record.id} is {record.state} in the Temporal namespace "
                f"{record.namespace!r}. If that is the same business operation, pass "
                f"shares_with=[{record.namespace!r}] to OncePlugin; if not, use another database."
            )

    async def _await_answer(
        self, guarded: GuardedActivity, record: Record, call: Call, *, may_send: bool
    ) -> Standing:
        """Wait inside the attempt: failing it to wait would use up the caller's attempts."""
        clock = self.runtime.loop.time
        standing, pauses = Standing(record), self.runtime.pauses()
        pauses_after_errors = self.runtime.pauses(first=0.5)
        while True:
            standing = await reconcile(
                self.runtime,
                guarded,
                standing.record,
                may_send=may_send,
                timeout=call.deadline - clock(),
                last_answer=standing.answer_kind,
            )
            record = standing.record
            if not standing.must_wait:
                return standing
            left = call.deadline - _TIME_TO_REPORT - clock()
            needs_a_person = record.state is State.IN_DOUBT and not guarded.policy.has_query
            if left <= 0 or needs_a_person or call.is_cancelled():
                raise _unknown(record)
            pause = next(pauses)
            if standing.answer_kind is AnswerKind.ERROR:
                pause = max(pause, next(pauses_after_errors))
            await asyncio.sleep(min(pause, left, proof.next_turn_in(record, guarded.policy)))

    async def _respond(self, guarded: GuardedActivity, call: Call, sent: Sent) -> Any:
        """For an attempt whose own result is not the one stored."""
        record, error = sent.record, sent.error
        if record.state is State.OPEN and sent.harmless:
            if isinstance(error, errors.NotSent):
                raise error
            raise errors.NotSent(f"{record.name} {record.id} has not been applied.") from error
        if record.state in APPLIED or (record.state in REFUSED and sent.harmless):
            return await self._replay(guarded, record)
        # A refusal that met an earlier doubt ends nothing: the next attempt has to ask.
        raise _unknown(
            record, None if sent.harmless else error, call.non_retryable_types
        ) from error

    def _has_result(self, record: Record) -> bool:
        """One that stands, and that Temporal can deliver."""
        return (
            record.state is State.SUCCEEDED
            and record.result is not None
            and record.result_size <= self._payloads.max_result_bytes
        )

    async def _replay(self, guarded: GuardedActivity, record: Record) -> Replay:
        if self._has_result(record):
            return await self._payloads.stored_result(guarded, record)
        if record.state is State.DECLINED:
            raise await self._payloads.stored_refusal(record)
        raise _closed(record)


def _is_identical(request: Request, record: Record) -> bool:
    return record.request == request.blank.request and record.namespace == request.blank.namespace


def _closed(record: Record) -> ApplicationError:
    subject = f"{record.name} {record.id}"
    if record.state is State.SUCCEEDED:
        return errors.ResultUnavailable(
            f"{subject} succeeded and will not run again, but its result is too large for "
            "Temporal or could not be serialised. Resolve its review with a result that fits."
        )
    if record.state is State.VOIDED:
        return errors.Voided(
            f"{subject} was never applied, and is closed. Use a new key, or reopen it."
        )
    return errors.Undone(f"{subject} is {record.state}, so its result no longer stands.")


def _unknown(
    record: Record, cause: BaseException | None = None, final_types: Sequence[str] = ()
) -> errors.OutcomeUnknown:
    """Keeps what the body's own error said about retries, without passing it off as a failure."""
    told = cause if isinstance(cause, ApplicationError) else None
    final = bool(told and told.non_retryable) or (
        cause is not None and error_type(cause) in final_types
    )
    return errors.OutcomeUnknown(
        f"{record.name} {record.id} may have had its effect."
        + (f" It waits for a review ({record.review})." if record.review else ""),
        non_retryable=final,
        next_retry_delay=told.next_retry_delay if told else None,
    )


def _outcome_label(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "cancelled"
    if isinstance(error, errors.StoreUnavailable):
        return errors.StoreUnavailable.__name__
    if type(error).__module__ == errors.__name__:
        return type(error).__name__
    return "Declined" if type(error) is ApplicationError and error.non_retryable else "error"
