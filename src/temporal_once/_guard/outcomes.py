"""What a caller is told: the stored outcome, or an error that says where the operation stands."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import NoReturn

from temporalio.exceptions import ApplicationError

from temporal_once import errors
from temporal_once._guard.attempt import Attempt, StepTries, Write
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.payloads import Replay, error_type
from temporal_once._guard.runtime import Runtime
from temporal_once._rules.operations import callers, decisions
from temporal_once._rules.operations.callers import Callers
from temporal_once._rules.operations.record import Record
from temporal_once._rules.operations.trust import ERASED_KEY
from temporal_once._rules.states import State
from temporal_once._store.store_interface import update


class Held(Exception):
    """The call must wait for a person, or for another operation, before it may go on."""

    def __init__(self, record: Record, because: str) -> None:
        """`record` is the operation that the call waits for, which may be the call's own."""
        super().__init__(f"It waits because {record.name} {record.id} {because}.")
        self.record = record

    def as_error(self) -> errors.NotSent:
        """Return the error that ends the held attempt, without using up one of the call's tries."""
        error = errors.NotSent(f"This attempt sent nothing. {self}")
        error.waited = True
        return error


def _closed(record: Record) -> ApplicationError:
    """Build the error for a settled operation that has no result or refusal to replay."""
    subject = f"{record.name} {record.id}"
    if record.key == ERASED_KEY and record.state in (State.SUCCEEDED, State.DECLINED):
        kind = errors.ResultUnavailable if record.state is State.SUCCEEDED else errors.Declined
        return kind(f"{subject} {record.state} and will not run again. Its data has been erased.")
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


def unknown(
    record: Record,
    cause: BaseException | None = None,
    final_types: Sequence[str] = (),
    retry_in: timedelta | None = None,
) -> errors.OutcomeUnknown:
    message = f"{record.name} {record.id} may have had its effect."
    if record.review:
        message += f" It waits for a review ({record.review})."
    return unknown_as(message, cause, final_types, retry_in)


def unknown_as(
    message: str,
    cause: BaseException | None,
    final_types: Sequence[str],
    retry_in: timedelta | None = None,
) -> errors.OutcomeUnknown:
    """Build the `OutcomeUnknown` for a call that may have had an effect.

    `cause` is the body's own error, which a workflow would mistake for a definite failure. Only its
    retry settings are copied: its delay, and whether it is non-retryable, either by its own flag or
    because the retry policy lists its type in `final_types`.
    """
    told = cause if isinstance(cause, ApplicationError) else None
    final = bool(told and told.non_retryable) or (
        cause is not None and error_type(cause) in final_types
    )
    return errors.OutcomeUnknown(
        message,
        non_retryable=final,
        next_retry_delay=told.next_retry_delay if told else retry_in,
    )


def not_sent(record: Record, because: str, *, final: bool) -> errors.NotSent:
    message = f"This attempt did not send {record.name} {record.id}: {because}."
    return errors.NotSent(message, non_retryable=final)


def label_of(error: BaseException) -> str:
    """Name an attempt's error for metrics and spans, from a small fixed set of labels."""
    if not isinstance(error, Exception):
        return "cancelled"
    if isinstance(error, errors.StoreUnavailable):
        return errors.StoreUnavailable.__name__
    if type(error).__module__ == errors.__name__:
        return type(error).__name__
    return "Declined" if type(error) is ApplicationError and error.non_retryable else "error"


def raise_about(id: str, error: BaseException) -> NoReturn:
    """Raise a copy of the guard's error with the operation's id, or any other error as it is.

    The id must not go on the error itself, which other calls may share: all the calls of a failed
    commit raise one error, and a body may raise a constant. A workflow would then be given another
    call's id, and would ask about that operation for its own. `NothingToUndo` keeps the id of the
    original.
    """
    if not isinstance(error, errors.CallError) or isinstance(error, errors.NothingToUndo):
        raise error
    named = copy_of(error)
    named.operation = id
    raise named


def copy_of(error: errors.CallError) -> errors.CallError:
    """Copy an error with its cause and traceback."""
    # The copy skips its class's `__init__`, since a user's subclass may take other arguments.
    copy = type(error).__new__(type(error), *error.args)
    vars(copy).update(vars(error))
    copy.__cause__ = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return copy.with_traceback(error.__traceback__)


async def replay(runtime: Runtime, guarded: GuardedActivity, record: Record) -> Replay:
    """Return a settled operation's stored result, or raise its refusal or why it is closed."""
    payloads = runtime.payloads
    if payloads.has_result(record):
        stored = await payloads.stored_result(guarded, record)
        if record.owner is None and Callers.of(record).given:
            await _require_readable(runtime, guarded, record, stored)
        return stored
    if record.state is State.DECLINED and record.key != ERASED_KEY:
        raise await payloads.stored_refusal(guarded, record)
    raise _closed(record)


async def _require_readable(
    runtime: Runtime, guarded: GuardedActivity, record: Record, stored: Replay
) -> None:
    """Check that a result which a person supplied can be decoded, and open a review if not.

    Once a result that cannot be decoded is in a history, it blocks that workflow for good.
    """
    try:
        stored.value()
    except Exception:
        if change := decisions.unreadable(record, guarded.policy):
            await runtime.store.write(change)
        raise errors.OutcomeUnknown(
            f"{record.name} {record.id} succeeded, but the result that a person gave cannot be "
            "decoded. It waits for a review (undeliverable)."
        ) from None


async def note_heard(step: StepTries | None, id: str, write: Write) -> None:
    """Make a write which says that the workflow learns of an outcome, or postpone it for a step."""
    if step:
        step.postponed.setdefault(id, []).append(write)
    else:
        await write()


async def collect(
    runtime: Runtime, guarded: GuardedActivity, record: Record, attempt: Attempt
) -> None:
    """Record that a caller is being told of the effect, so that no review reports it as unseen.

    An attempt that has been cancelled or has timed out records nothing, because its result may
    never reach the workflow.
    """
    if not (attempt.is_cancelled() or runtime.loop.time() >= attempt.deadline):
        collected = partial(callers.collected, policy=guarded.policy, call=attempt.call_id)
        await note_heard(attempt.step, record.id, partial(update, runtime.store, record, collected))
