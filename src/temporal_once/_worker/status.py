"""The activity through which `execute` runs an operation's status query."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from temporalio import activity
from temporalio.common import RawValue

from temporal_once._guard.activity import GuardedActivity
from temporal_once._guard.call import Replay
from temporal_once._guard.guard import Guard
from temporal_once._rules import proof
from temporal_once._store.store import SqlStore
from temporal_once._worker.calls import origin_of
from temporal_once.workflow.protocol import Verdict, status_activity


def status_activity_for(
    guard: Guard, store: SqlStore, guarded: GuardedActivity
) -> Callable[..., Any]:
    async def status(question: dict[str, Any], *args: RawValue) -> Any:
        info = activity.info()
        waited = (info.started_time - info.scheduled_time).total_seconds()
        found = await guard.check(
            guarded,
            origin_of(info),
            args,
            may_send=question["may_send"],
            age=question["age"] + waited,
        )
        if isinstance(found, Replay):
            if guard.runtime.payloads.serializers.converter_reads_context:
                return Verdict("replay").as_result()
            return RawValue(found.payload)
        if not found.must_wait:
            return Verdict("send").as_result()
        record = found.record
        blocking = guarded.original if guarded.original and record.undo else guarded
        pause = proof.pause_before_asking(record, blocking.policy)
        if info.workflow_id and not await store.watch(record, info.namespace, info.workflow_id):
            pause = min(pause, proof.SHORTEST_PAUSE)
        return Verdict("wait", record.id, pause).as_result()

    # Temporal decodes by position. The guard needs each argument exactly as the workflow wrote it.
    count = len(guarded.parameters.names)
    hints = {"question": dict, **{f"argument_{n}": RawValue for n in range(count)}}
    parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in hints]
    status.__annotations__, vars(status)["__signature__"] = hints, Signature(parameters)
    return activity.defn(name=status_activity(guarded.activity_name))(status)
