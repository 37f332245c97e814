"""The sweeper's second look at a settled record. It never performs an effect."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from temporal_once._guard.activity import GuardedActivity
from temporal_once._guard.reconcile import ask
from temporal_once._guard.runtime import Runtime
from temporal_once._rules import rechecks
from temporal_once._rules.proof import Answer, AnswerKind
from temporal_once._rules.record import WAITING, Change, Record
from temporal_once._rules.states import APPLIED, UNANSWERED


async def recheck(
    runtime: Runtime,
    guarded: GuardedActivity,
    record: Record,
    has_left: Callable[[Record], Awaitable[bool | None]],
) -> None:
    """`has_left` says whether the caller has closed, or gives None if a later run has completed.

    A change that loses its compare-and-swap is left for the next look.
    """
    change = None
    if record.uncollected == WAITING and (left := await has_left(record)) is not False:
        change = (rechecks.uncollected if left else rechecks.seen_to)(record, guarded.policy)
    elif record.rechecking_since is not None and record.state not in UNANSWERED:
        change = await _ask_again(runtime, guarded, record)
    if change:
        await runtime.store.write(change)


async def _ask_again(runtime: Runtime, guarded: GuardedActivity, record: Record) -> Change | None:
    for generation in range(1, record.generation):  # each had a reference of its own
        answer = await ask(
            runtime, guarded, replace(record, generation=generation, checkpoints=None)
        )
        is_current = record.state in APPLIED and await _is_stored(runtime, guarded, record, answer)
        if answer.kind in rechecks.SHOWS_AN_EFFECT and not is_current:
            return rechecks.late_effect(record, guarded.policy, answer)
    answer = await ask(runtime, guarded, record)
    is_stored = record.state in APPLIED and await _is_stored(runtime, guarded, record, answer)
    return rechecks.apply_recheck(record, guarded.policy, answer, is_stored_effect=is_stored)


async def _is_stored(
    runtime: Runtime, guarded: GuardedActivity, record: Record, answer: Answer
) -> bool:
    if answer.kind is not AnswerKind.APPLIED or answer.outcome is None:
        return False
    if (payload := answer.outcome.payload) is None or record.result is None:
        return True  # there is nothing to compare
    found = replace(record, result=payload.blob or payload.inline)
    result = (await runtime.payloads.stored_result(guarded, found)).value()
    return await runtime.payloads.holds_result(guarded, record, result)
