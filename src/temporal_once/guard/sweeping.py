"""The sweeper's look at one unsettled record. It never performs an effect."""

from collections.abc import Awaitable, Callable

from temporal_once.guard import undo
from temporal_once.guard.operation import Operation
from temporal_once.guard.reconcile import reconcile
from temporal_once.guard.runtime import Runtime
from temporal_once.rules import closing, proof
from temporal_once.rules.record import UNANSWERED, Record, State
from temporal_once.store.protocol import update


async def sweep(
    runtime: Runtime,
    operation: Operation,
    record: Record,
    is_gone: Callable[[str], Awaitable[bool]],
) -> Record:
    """`record` is a fresh reading. `is_gone` says whether no run of a workflow id is open."""
    policy = operation.policy
    if record.state is State.RUNNING and proof.stopped_for(record) < 0:
        return await update(
            runtime.store, record, lambda record: proof.flag_overdue(record, policy)
        )
    if record.state in UNANSWERED:
        # A workflow may be between two retries, so a dedupe window is left to run out.
        record = (await reconcile(runtime, operation, record, may_send=True)).record
    elif record.state is State.OPEN:
        gone = await is_gone(record.workflow_id) if record.workflow_id else None
        if change := closing.tidy(record, policy, workflow_gone=gone):
            return change.record if await runtime.store.write(change) else record
    if record.state is State.UNDOING:
        record = await undo.follow(runtime, policy, record)
    return record
