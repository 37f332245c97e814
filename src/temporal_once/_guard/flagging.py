"""Flags the keys that a workflow gave up on, and holds back calls that would conflict with them.

A workflow that hears "not applied" may go on to another effect, such as a refund. The key is still
open, so another run could send it, and both effects would stand. The later effect, or "follower",
therefore flags the key's record before it runs. Another run that calls a flagged key waits for a
review. The rules are in `_rules/operations/flags.py`.
"""

import asyncio
from collections.abc import Collection, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial, reduce
from operator import getitem
from typing import Any, NamedTuple
from uuid import UUID

from temporal_once._guard.attempt import Attempt, StepTries
from temporal_once._guard.declarations.decorators import declaration_named
from temporal_once._guard.declarations.guarded_activity import GuardedActivity, Key
from temporal_once._guard.outcomes import Held, note_heard
from temporal_once._guard.payloads import Request, unsaved_record
from temporal_once._guard.runtime import Runtime, Scheduled, logger
from temporal_once._protocol import MOST_CALLS, GivenUp, GivenUpCall
from temporal_once._rules.keys import operation_id
from temporal_once._rules.operations import callers, flags, step_calls
from temporal_once._rules.operations.callers import was_sent_by
from temporal_once._rules.operations.flags import Clearance, Follower
from temporal_once._rules.operations.record import Change, Definition, Policy, Record, Serialized
from temporal_once._rules.states import APPLIED, State
from temporal_once._store.store_interface import reread, update
from temporal_once.errors import InvalidRequest, Voided

# How many given-up calls a worker caches the operation's id for.
_MOST_REMEMBERED = 10_000
# Of the applied steps of a call that gave no result, this many are flagged. One is enough for a
# review, and each later effect of the workflow reads them all.
_MOST_APPLIED_STEPS = 100
# Rebuilds a key field's value from plain JSON, by the name of its type in `Policy.key_types`.
_FROM_JSON: dict[str | None, Any] = {
    "number": lambda value: Decimal(str(value)),
    "UUID": UUID,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    **dict.fromkeys((None, "text", "bool"), lambda value: value),
}


class GivenUpKey(NamedTuple):
    """A call that a workflow gave up on, with the record and the policy of its operation."""

    record: Record
    policy: Policy
    call: GivenUpCall


class _Unsaved(NamedTuple):
    record: Record
    request: Serialized


class Flagging:
    """Applies the rules for flags before each send, replay and unguarded activity."""

    def __init__(self, runtime: Runtime) -> None:
        self._store = runtime.store
        self._keys = GivenUpKeys(runtime)

    async def require_own_key_free(self, record: Record, policy: Policy, attempt: Attempt) -> None:
        """Raise `Held`, and open a review, if a flag forbids this attempt to send its own key."""
        if flags.may_send(record, policy, _own_runs(attempt.call_id, attempt.given_up)):
            return
        if followers := flags.flag_of(record).followers:
            found = await asyncio.gather(*map(self._store.read, followers))
            if all(map(flags.came_to_nothing, found, followers.values())):
                # None of the later effects was applied, so the flag is moot. If another follows
                # now, it changes this record, and our claim then loses its compare-and-swap.
                return
        await update(self._store, record, partial(flags.hold_sender, policy=policy))
        raise Held(record, "was taken as not applied, and other effects followed (overtaken)")

    async def before_send(self, request: Request, attempt: Attempt) -> None:
        """Flag the keys that the workflow gave up on before this send. Raises as `_follow` does."""
        guarded = request.guarded
        own = {request.blank.id}
        # An undo settles its original's key itself, so it need not flag that key.
        if guarded.original and request.is_readable:
            own.add(guarded.original.id_of(request.key))
        found = await self._find(attempt.given_up)
        await self._hear(found, {request.blank.id}, attempt.step)
        keys = [
            key for key in found if key.record.id not in own and not _is_loop(key, guarded.name)
        ]
        if guarded.policy.is_cheap:
            return
        # After this effect, the workflow forgets all but its latest `MOST_CALLS` given-up calls.
        # Later effects will not flag the older keys, so those get a catch-all entry now.
        dropped = set(attempt.given_up.calls[:-MOST_CALLS])
        await self._flag(
            [key for key in keys if key.call in dropped], [guarded.name, flags.UNLISTED]
        )
        follower = Follower(request.blank.id, attempt.call_id)
        await self._follow(keys, guarded.name, attempt.call_id, attempt.given_up, follower)

    async def before_batch(
        self,
        guarded: GuardedActivity,
        items: Collection[str],
        call: str,
        given_up: GivenUp,
        step: StepTries,
    ) -> None:
        """Like `before_send`, for all the items of a batch."""
        found = await self._find(given_up)
        await self._hear(found, items, step)
        keys = [key for key in found if not (key.record.id in items or _is_loop(key, guarded.name))]
        if not guarded.policy.is_cheap:
            await self._follow(keys, guarded.name, call, given_up)

    async def _hear(
        self, keys: Sequence[GivenUpKey], called: Collection[str], step: StepTries | None
    ) -> None:
        """Note that a run which went on without these outcomes is calling for them again."""
        for record, policy, earlier in keys:
            if record.id in called and earlier.is_in_doubt:
                hear = partial(flags.hear, policy=policy, given_up=earlier)
                await note_heard(step, record.id, partial(update, self._store, record, hear))

    async def before_unguarded(self, activity: str, call: str, given_up: GivenUp) -> None:
        """Like `before_send`, for an activity that is not guarded."""
        await self._follow(await self._find(given_up), activity, call, given_up)

    async def _follow(
        self,
        keys: Sequence[GivenUpKey],
        effect: str,
        call: str,
        given_up: GivenUp,
        follower: Follower | None = None,
    ) -> None:
        """Flag the keys as followed by `effect`, and check that the effect may go ahead.

        Raises:
            Held: If another run is sending one of the keys, or has applied it.
            Voided: If a person has decided that the effect must not be sent.
        """
        for record, policy, earlier in await self._flag(keys, [effect], follower):
            run = earlier.run_id
            match flags.clearance(record, policy, earlier, _own_runs(call, given_up), call):
                case Clearance.WAIT:
                    raise Held(record, "was taken as not applied, and another run is sending it")
                case Clearance.REVIEW:
                    hold = partial(
                        flags.hold_follower, policy=policy, run=run, call=call, effect=effect
                    )
                    await update(self._store, record, hold)
                    because = "was taken as not applied, and another run applied it (overtaken)"
                    raise Held(record, because)
                case Clearance.STOP:
                    raise Voided(
                        f"A person stopped this call of {effect}, because another run had applied "
                        f"{record.name} {record.id}."
                    )

    async def enter(self, request: Request) -> None:
        """Give a key a record if it has none, because a flag needs one to be stored in."""
        enter = partial(flags.enter, policy=request.guarded.policy, payloads=(request.serialized,))
        await update(self._store, await reread(self._store, request.blank), enter)

    async def flag(self, given_up: GivenUp, effects: Collection[str]) -> None:
        """Flag the keys for effects that had already started when the workflow gave up.

        Those effects carried no header that named the calls, so the workflow asks for this in an
        activity of its own. It also does so to report a call that it has left in doubt.
        """
        for call in given_up.calls:
            if call.call_with_steps and call.is_in_doubt:
                id = f"{call.run_id}/{call.call_with_steps}"
                await self._store.change_call(id, step_calls.leave_unheard)
        for record, policy, call in await self._find(given_up):
            if call.is_in_doubt:
                leave = partial(flags.leave_unheard, policy=policy, given_up=call)
                await update(self._store, record, leave)
        await self._flag(await self._find(given_up), effects)

    async def _flag(
        self, keys: Sequence[GivenUpKey], effects: Collection[str], follower: Follower | None = None
    ) -> list[GivenUpKey]:
        async def flag(key: GivenUpKey) -> GivenUpKey:
            def follow(record: Record) -> Change | None:
                return flags.follow(record, key.policy, key.call, effects, follower)

            return key._replace(record=await update(self._store, key.record, follow))

        return await asyncio.gather(*map(flag, keys))

    async def before_replay(self, replayed: Record, own: Policy, attempt: Attempt) -> None:
        """Update the flags on the workflow's given-up keys, before it is given a stored result.

        A stored result tells the workflow that an effect stands, just as a new send would.
        """
        if replayed.state not in APPLIED:
            return
        found = await self._find(attempt.given_up)
        await self._hear(found, {replayed.id}, attempt.step)
        for key in found:
            record, policy, earlier = key
            is_earlier = replayed.created_at < record.created_at
            if record.id == replayed.id:
                if earlier.is_in_doubt:
                    continue
                rule = partial(flags.waive, policy=policy, run=earlier.run_id)
            elif _is_loop(key, replayed.name):
                continue
            elif is_earlier and not callers.was_sent_by(replayed, attempt.call_id, None):
                rule = partial(flags.restart, policy=policy)
            elif not own.is_cheap:
                rule = partial(
                    flags.follow, policy=policy, given_up=earlier, effects=[replayed.name]
                )
            else:
                continue
            await update(self._store, record, rule)

    async def _find(self, given_up: GivenUp) -> list[GivenUpKey]:
        found = await asyncio.gather(*map(self._keys.find, given_up.calls))
        return [key for keys in found for key in keys]


def _is_loop(key: GivenUpKey, name: str) -> bool:
    """Whether this is a further call of the same function as a step of a call that failed."""
    return bool(key.call.call_with_steps) and key.record.name == name


def _own_runs(call: str, given_up: GivenUp) -> set[str]:
    """Return the runs that count as this call's own, such as its parent and its children."""
    return {callers.run_of(call), *given_up.runs}


class GivenUpKeys:
    """Finds the record of a call that a workflow gave up on, and makes one if there is none."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # Caches each call's operation id. Finding one means reading a workflow's history, which is
        # slow, and every later effect of that workflow names the same calls.
        self._ids: dict[GivenUpCall, asyncio.Task[str | None]] = {}

    async def find(self, call: GivenUpCall) -> list[GivenUpKey]:
        """There are none if the activity is not guarded in this store, or has no record."""
        return [
            GivenUpKey(record, await self._runtime.policy_of(record.name), call)
            for record in await self._records_of(call)
        ]

    async def _records_of(self, call: GivenUpCall) -> list[Record]:
        store, run = self._runtime.store, call.run_id
        if call.call_with_steps:
            senders = callers.step_attempts_of(f"{run}/{call.call_with_steps}")
            steps = await store.sent_by(call.workflow_id, senders)
            others = [step for step in steps if step.state is not State.SUCCEEDED]
            return callers.left_standing(steps)[:_MOST_APPLIED_STEPS] + others
        if call.is_whole_run:
            sent = await store.sent_by(call.workflow_id, f"{run}/")
            return [record for record in sent if record.state is State.SUCCEEDED][-1:]
        if call.local_name:
            sender = f"{run}/{call.local_name}"
            sent = await store.sent_by(call.workflow_id, sender)
            return [record for record in sent if was_sent_by(record, sender, None)]
        id = call.operation or await self._id_of(call)
        record = await store.read(id) if id else None
        return [record] if record else []

    async def _id_of(self, call: GivenUpCall) -> str | None:
        task = self._ids.get(call)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._ids[call] = self._runtime.spawn(self._enter(call), awaited=True)
            if len(self._ids) > _MOST_REMEMBERED:
                del self._ids[next(iter(self._ids))]
        return await asyncio.shield(task)

    def _imported(self, activity: str) -> GuardedActivity | None:
        """Find a guarded activity that this worker serves, or that its process has imported."""
        runtime = self._runtime
        for served in runtime.activities.values():
            if served.activity_name == activity:
                return served
        if (declaration := declaration_named(activity)) is None:
            return None
        lease = timedelta(seconds=runtime.store.lease)
        guarded = GuardedActivity(declaration, declaration.activity, lease)
        guarded.scope = runtime.restore_detector.status.scope or ""
        return guarded

    async def operation_of(self, scheduled: Scheduled) -> str | None:
        """Return the id of the operation that a call in a history is for, if that can be told."""
        activity = scheduled.origin.activity_type or ""
        declared = self._imported(activity) or (await self._runtime.store.declare([])).get(activity)
        try:
            return (await self._unsaved(declared, scheduled)).record.id if declared else None
        except InvalidRequest:
            return None

    async def _enter(self, call: GivenUpCall) -> str | None:
        """Work out a call's operation id, and give the operation a record if it has none.

        This is for a call whose workflow never learned the id, such as one that never started. The
        key comes from the arguments in the workflow's history.
        """
        runtime = self._runtime
        declared = self._imported(call.activity) or (await runtime.store.declare([])).get(
            call.activity
        )
        if not declared:
            return None
        if not (scheduled := await runtime.temporal.scheduled(call)):
            self._ids.pop(call, None)  # The workflow may yet report the call with its arguments.
            return None
        try:
            blank, request = await self._unsaved(declared, scheduled)
        except InvalidRequest as error:
            logger.warning(
                "Workflow %s gave up on a call of %s, whose key cannot be flagged: %s",
                call.workflow_id,
                call.activity,
                error.message,
            )
            return None
        if call.is_in_doubt:
            known = (await runtime.store.declare([])).get(declared.name)
            if known is None or scheduled.age > known.guarded_for:
                # The call may have run before the activity was guarded. Create no record, because
                # an `open` one would say that nothing was applied.
                return blank.id
        enter = partial(flags.enter, policy=declared.policy, payloads=(request,))
        return (await update(runtime.store, await reread(runtime.store, blank), enter)).id

    async def _unsaved(
        self, declared: GuardedActivity | Definition, scheduled: Scheduled
    ) -> _Unsaved:
        runtime, (origin, arguments, _) = self._runtime, scheduled
        if isinstance(declared, GuardedActivity):
            found = await runtime.payloads.request(declared, origin, arguments, typed=False)
            return _Unsaved(found.blank, found.serialized)
        serializer = runtime.payloads.serializers.at(origin)
        payloads = [argument.payload for argument in arguments]
        key = _key_in(declared, [*map(serializer.decode, payloads), origin.workflow_id])
        request = await serializer.encode(payloads)
        scope = runtime.restore_detector.status.scope or ""
        id = operation_id(declared.name, key.fields, key.values, scope)
        blank = unsaved_record(id, declared.name, key.as_json(), origin, "", request)
        return _Unsaved(blank, request)


def _key_in(definition: Definition, arguments: Sequence[Any]) -> Key:
    """Read a key from arguments in plain JSON, for an activity whose code this worker lacks.

    The workflow's id comes after the arguments. The activity's own workers have stored the path and
    the type of each key field.
    """
    policy = definition.policy
    try:
        values = [
            _FROM_JSON[kind](reduce(getitem, path, arguments[position]))
            for (position, path), kind in zip(policy.key_paths, policy.key_types, strict=True)
        ]
    except (LookupError, TypeError, ValueError, ArithmeticError):
        values = []
    if not values:
        raise InvalidRequest("Import that activity in this worker's process.")
    return Key(definition.key_fields, values)
