"""Asks the provider about an unanswered operation, for retries, workflows and the sweeper alike."""

import asyncio
import inspect
from typing import Any

from msgspec import Struct

from temporal_once.errors import Declined, StoreUnavailable
from temporal_once.guard.current import CurrentOperation, current
from temporal_once.guard.operation import Operation
from temporal_once.guard.payloads import error_type
from temporal_once.guard.runtime import Runtime, logger
from temporal_once.rules import proof
from temporal_once.rules.answers import Applied, NeedsReview, NotFound, Pending
from temporal_once.rules.keys import generation_id
from temporal_once.rules.proof import Answer, Said
from temporal_once.rules.record import UNANSWERED, Record
from temporal_once.store.protocol import reread, update

QUERY_TIMEOUT = 60.0


class Standing(Struct, frozen=True):
    record: Record
    resend_until: float | None = None  # on the loop's clock: a resend is safe if it stops by then
    said: Said | None = None

    @property
    def must_wait(self) -> bool:
        return self.record.state in UNANSWERED and self.resend_until is None


async def reconcile(
    runtime: Runtime,
    operation: Operation,
    record: Record,
    *,
    may_send: bool,
    timeout: float = QUERY_TIMEOUT,
    last_said: Said | None = None,
) -> Standing:
    """Ask once and store what follows. It never performs an effect.

    `may_send` says whether anyone might still send again, which would make a review premature.
    """
    store, policy = runtime.store, operation.policy
    began = asyncio.get_running_loop().time()
    found = await reread(store, record)
    record = asked = await update(store, found, lambda record: proof.expire(record, policy))
    if asked.state not in UNANSWERED:
        return Standing(asked)
    if asked.state is not found.state:
        runtime.metrics.doubt(asked.name)
    answer = None
    if policy.has_query:
        answer = heard = await _ask(runtime, operation, asked, min(timeout, QUERY_TIMEOUT))
        runtime.metrics.answer(asked.name, heard.said.value)
        record = await update(
            store, asked, lambda record: proof.weigh(record, policy, asked, heard)
        )
        if record is asked and heard.said is not last_said:
            detail = {"answer": heard.said.value} | ({"error": heard.error} if heard.error else {})
            await store.note(asked, "asked", detail)
    said = answer.said if answer else None
    if record.state not in UNANSWERED:
        runtime.metrics.settled(asked.name, proof.unsettled_for(asked))
        logger.info("Operation %s %s is now %s", record.name, record.id, record.state)
        return Standing(record, said=said)

    def resend_for(record: Record) -> float:
        return proof.resend_for(record, policy, answer) if may_send else 0

    record = await update(
        store, record, lambda record: proof.escalate(record, policy, answer, resend_for(record) > 0)
    )
    window = resend_for(record)
    return Standing(record, began + window if window > 0 else None, said)


async def _ask(runtime: Runtime, operation: Operation, record: Record, timeout: float) -> Answer:
    try:
        async with asyncio.timeout(timeout):
            answer = await _run_query(runtime, operation, record)
        match answer:
            case Applied():
                return Answer(Said.APPLIED, await runtime.payloads.success(record, answer.result))
            case Declined():
                return Answer(Said.DECLINED, await runtime.payloads.refusal(record, answer))
            case NotFound():
                return Answer(Said.NOT_FOUND)
            case Pending():
                return Answer(Said.PENDING)
            case NeedsReview():
                reason = await runtime.payloads.sealers.of(record).seal([answer.reason])
                return Answer(Said.NEEDS_REVIEW, evidence=reason)
        problem = f"it returned a {type(answer).__name__}, not an answer such as NotFound()"
    except StoreUnavailable:
        raise
    except Exception as error:
        problem = error_type(error)  # not its message, which may quote the request
    logger.warning("The status query of %s %s could not tell: %s", record.name, record.id, problem)
    return Answer(Said.ERROR, error=problem)


async def _run_query(runtime: Runtime, operation: Operation, record: Record) -> Any:
    query, payloads = operation.query, runtime.payloads
    if query is None:
        raise LookupError("its instance is on another worker")
    args = await payloads.arguments(operation, record)
    original = None
    if operation.original:
        undone = await runtime.store.read(operation.original.id_of(operation.key(args)))
        original = await payloads.original(operation.original, undone) if undone else None
    id = generation_id(record.id, record.generation)
    token = current.set(CurrentOperation(id, await payloads.checkpoints(record), original))
    try:
        if inspect.iscoroutinefunction(query):
            return await query(*args)
        return await asyncio.to_thread(query, *args)
    finally:
        current.reset(token)
