"""Effects in the store's own database, which commit with their record or not at all."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from sqlalchemy import Connection

from temporal_once.errors import InvalidRequest
from temporal_once.guard.body import Body
from temporal_once.guard.call import Call, Request
from temporal_once.guard.current import NO_CHECKPOINTS, CurrentOperation, current
from temporal_once.guard.runtime import Runtime
from temporal_once.guard.sender import Sent, claim_for, is_refusal
from temporal_once.rules import sending
from temporal_once.rules.keys import generation_id
from temporal_once.rules.record import Change, Record
from temporal_once.store.database import Database, Session
from temporal_once.store.protocol import reread
from temporal_once.store.writing import write_changes


class _Taken(Exception):
    """Someone else changed the record first."""


async def transact(
    runtime: Runtime, database: Database, request: Request, call: Call, record: Record
) -> Sent | Record:
    """Like `Sender.send`. The uncommitted claim is the lock that duplicates wait on."""
    operation = request.operation
    body = Body(
        runtime.loop, operation.declaration, operation.in_thread, call.deadline, call.is_cancelled
    )
    work = _transact(runtime, database, request, call, record, body)
    try:
        # A thread cannot be stopped, so its transaction must outlive a cancelled attempt.
        return await (asyncio.shield(runtime.spawn(work)) if body.in_thread else work)
    except _Taken:
        return await reread(runtime.store, record)
    finally:
        body.bar()


async def _transact(
    runtime: Runtime, database: Database, request: Request, call: Call, record: Record, body: Body
) -> Sent:
    claim = claim_for(runtime, request, call, record)
    id = generation_id(record.id, record.generation)
    operation = CurrentOperation(id, NO_CHECKPOINTS, request.original)
    operation._body = body
    session: Session

    async def begin() -> None:
        # Not before the body's thread is there: a queued thread must not hold the database's lock.
        nonlocal session
        session = await stack.enter_async_context(database.session(sync=body.in_thread))
        await session.run(partial(_claim, claim))
        operation._connection = session.connection

    body.prepare = begin
    result = error = None
    async with AsyncExitStack() as stack:
        stack.callback(current.reset, current.set(operation))
        try:
            result = await call.invoke(request.args)
            ending = await runtime.payloads.success(record, result)
        except Exception as raised:
            if not (body.started and is_refusal(request, raised)):
                raise
            error, ending = raised, await runtime.payloads.refusal(record, raised)
            await session.run(Connection.rollback)
            await session.run(partial(_claim, claim))
        outcome = sending.conclude(
            claim.record, request.operation.policy, ending.how.value, ending, claim.record.owner
        )
        await session.run(partial(_commit, outcome))
    return Sent(outcome.record, result, error, stored=error is None, harmless=error is not None)


def _claim(claim: Change, connection: Connection) -> None:
    if write_changes(connection, [claim]) != [True]:
        raise _Taken


def _commit(outcome: Change, connection: Connection) -> None:
    if write_changes(connection, [outcome]) != [True]:
        raise InvalidRequest(
            f"{outcome.record.name} ended the transaction that it was given, so nothing was kept. "
            "Raise an exception to roll back, and leave the commit to the guard."
        )
    connection.commit()
