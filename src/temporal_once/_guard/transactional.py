"""Effects in the store's own database, which commit with their record or not at all."""

import asyncio

from temporal_once._guard.body import Body
from temporal_once._guard.call import Call, Request
from temporal_once._guard.current import NO_CHECKPOINTS, CurrentOperation, current
from temporal_once._guard.runtime import Runtime
from temporal_once._guard.sender import Sent, claim_for, is_refusal
from temporal_once._rules import sending
from temporal_once._rules.keys import generation_id
from temporal_once._rules.record import Record
from temporal_once._store.protocol import reread
from temporal_once.errors import InvalidRequest


class _Taken(Exception):
    """Someone else changed the record first."""


async def transact(runtime: Runtime, request: Request, call: Call, record: Record) -> Sent | Record:
    """Like `Sender.send`. The uncommitted claim is the lock that duplicates wait on."""
    guarded = request.guarded
    body = Body(
        runtime.loop, guarded.declaration, guarded.in_thread, call.deadline, call.is_cancelled
    )
    work = _transact(runtime, request, call, record, body)
    try:
        if body.in_thread:
            # A thread cannot be stopped, so its transaction must outlive a cancelled attempt.
            return await asyncio.shield(runtime.spawn(work, awaited=True))
        return await work
    except _Taken:
        return await reread(runtime.store, record)
    finally:
        body.bar()


async def _transact(
    runtime: Runtime, request: Request, call: Call, record: Record, body: Body
) -> Sent:
    claim = claim_for(runtime, request, call, record)
    id = generation_id(record.id, record.generation)
    operation = CurrentOperation(id, NO_CHECKPOINTS, request.original, body)
    transaction = runtime.store.transaction(
        sync=body.in_thread, deadline=call.deadline, is_cancelled=call.is_cancelled
    )

    async def begin() -> None:
        if not await transaction.claim(claim):
            raise _Taken
        operation._connection = transaction.connection

    # Not before the body's thread is there: a queued thread must not hold the database's lock.
    body.prepare = begin
    result = error = None
    token = current.set(operation)
    try:
        try:
            result = await call.invoke(request.args)
            outcome = await runtime.payloads.success(record, result)
        except Exception as raised:
            if not (body.started and is_refusal(request, raised)):
                raise
            error, outcome = raised, await runtime.payloads.refusal(record, raised)
            await begin()  # which rolls the body's writes back
        conclusion = sending.conclude(
            claim.record, request.guarded.policy, outcome.kind.value, outcome, claim.record.owner
        )
        if not await transaction.commit(conclusion):
            raise InvalidRequest(
                f"{record.name} ended the transaction that it was given, so nothing was kept. "
                "Raise an exception to roll back, and leave the commit to the guard."
            )
    finally:
        current.reset(token)
        await transaction.close()
    return Sent(conclusion.record, result, error, stored=error is None, harmless=error is not None)
