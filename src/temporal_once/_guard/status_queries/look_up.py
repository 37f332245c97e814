"""Asks a provider about an operation whose request the store may not have."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from temporal_once._guard.attempt import Attempt
from temporal_once._guard.declarations.guarded_activity import GuardedActivity
from temporal_once._guard.payloads import Request
from temporal_once._guard.runtime import Runtime
from temporal_once._guard.status_queries.reconcile import NO_WAIT, ask
from temporal_once._rules.operations.origin import Origin
from temporal_once._rules.operations.proof import ABSENT, Answer, AnswerKind
from temporal_once._rules.operations.record import Record
from temporal_once.errors import InvalidRequest

# Stands in for an answer when there is no status query, or no arguments that it can be trusted
# with.
CANNOT_ASK = Answer(AnswerKind.ERROR, unreadable=True)


class LookUp:
    """Runs status queries for one attempt, about its own operation, its undo or its original."""

    def __init__(self, runtime: Runtime, request: Request, attempt: Attempt) -> None:
        self._runtime, self._request, self._attempt = runtime, request, attempt

    def time_left(self) -> float:
        return self._attempt.deadline - self._runtime.loop.time()

    async def caller_age(self, if_unknown: float = math.inf, root: str = "") -> float:
        """Return the seconds since the first run of the caller's workflow id, or of `root`, began.

        `root` is used if it is given. Returns `if_unknown` if the request to Temporal fails.
        """
        workflow_id = root or self._attempt.origin.workflow_id
        try:
            age = await self._runtime.temporal.age_of(workflow_id) if workflow_id else None
        except Exception:
            return if_unknown
        return self._attempt.age if age is None else age

    async def ask(self, guarded: GuardedActivity, record: Record) -> Answer:
        """Run the status query of `guarded` for this record, with the best arguments available.

        Those are the stored request, or else the caller's own if it is calling `guarded`. Failing
        that, the query gets only the key's fields. If it needs more, it gets the caller's
        arguments, which were meant for another activity. They may differ from what was sent, so
        they can find an effect but cannot prove its absence.
        """
        if record.revision and record.request is not None:
            return await self._ask_with(guarded, record, None)
        if guarded is self._request.guarded and self._request.is_readable:
            return await self._ask_with(guarded, record, self._request.args)
        answer = CANNOT_ASK
        if args := _only_the_key(guarded, self._request.key.values):
            answer = await self._ask_with(guarded, record, args)
        if answer is not CANNOT_ASK and answer.error != AttributeError.__name__:
            return answer
        guess = await self.as_request_of(guarded, self._attempt.origin)
        answer = await self._ask_with(guarded, record, guess.args) if guess else CANNOT_ASK
        return CANNOT_ASK if answer.kind in ABSENT else answer

    async def _ask_with(
        self, guarded: GuardedActivity, record: Record, args: Sequence[Any] | None
    ) -> Answer:
        if not guarded.policy.has_query:
            return CANNOT_ASK
        # After a restore, each item of a batch asks whether it has been undone. Thousands of such
        # queries at once would time out, and would starve the provider's other callers.
        is_one_of_many = self._request.guarded.policy.is_batch and not guarded.policy.is_batch
        async with self._runtime.bulkheads[guarded.name].item_turns if is_one_of_many else NO_WAIT:
            left, key = self.time_left(), self._request.key
            return await ask(self._runtime, guarded, record, timeout=left, args=args, key=key)

    async def as_request_of(self, guarded: GuardedActivity, origin: Origin) -> Request | None:
        """Read the caller's arguments as a request of `guarded`.

        Returns None if they do not fit its signature, or give another key there.
        """
        request = self._request
        if guarded is request.guarded:
            return request if request.is_readable else None
        try:
            other = await self._runtime.payloads.request(guarded, origin, request.args, typed=False)
        except InvalidRequest:
            return None
        return other if other.blank.id == guarded.id_of(request.key) else None


def _only_the_key(guarded: GuardedActivity, values: Sequence[Any]) -> Sequence[Any] | None:
    """Build stand-in arguments that have the key's fields and no others, if that is possible.

    A status query that reads any other field raises `AttributeError`.
    """
    if not guarded.key_paths or len(values) != len(guarded.key_paths):
        return None
    root = SimpleNamespace()
    for path, value in zip(guarded.key_paths, values, strict=True):
        if not path:
            continue  # This is the workflow's id, which is in no argument.
        owner = root
        for step in path[:-1]:
            owner = vars(owner).setdefault(step, SimpleNamespace())
        setattr(owner, path[-1], value)
    names = guarded.parameters.names
    return [getattr(root, name) for name in names] if vars(root).keys() >= set(names) else None
