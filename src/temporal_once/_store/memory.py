"""A store that lives in one process, for unit tests and the simulator. It is not durable."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from temporal_once._rules.operations.callers import has_sender
from temporal_once._rules.operations.record import Change, Definition, Record
from temporal_once._rules.operations.step_calls import StepCall
from temporal_once._rules.operations.trust import (
    REVISIONS_SKIPPED,
    Caller,
    RestoreMarker,
    StoreStatus,
    after_step,
)
from temporal_once._rules.review_kinds import ReviewKind, ReviewRequest
from temporal_once._rules.states import SETTLED
from temporal_once._store.store_interface import Written, lost_to
from temporal_once.errors import ConfigurationError


class MemoryJournalEntry(NamedTuple):
    operation: str
    at: float
    event: str
    state: str
    detail: dict[str, Any]


class MemoryStore:
    """Implements `Store`, and is held to the same contract tests as the SQL store."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.epoch = 0
        self.known = StoreStatus("in memory", None, 0.0)
        self.witnesses: list[RestoreMarker] = []
        self.records: dict[str, Record] = {}
        self.step_calls: dict[str, StepCall] = {}
        self.journal: list[MemoryJournalEntry] = []
        self.open_reviews: dict[tuple[str, ReviewKind], ReviewRequest] = {}
        self._blobs: dict[tuple[str, bytes], bytes] = {}
        self._definitions: dict[str, tuple[Definition, float]] = {}

    async def read(self, id: str) -> Record | None:
        record = self.records.get(id)
        return record and replace(record, read_at=self.clock())

    async def write(self, change: Change) -> Written:
        new, now = change.record, self.clock()
        old = self.records.get(new.id)
        if not (
            change.follows(old.revision, old.owner, old.created_at, old.updated_at)
            if old
            else new.revision == 1
        ):
            return lost_to(replace(old, read_at=now)) if old and new.revision == 1 else False
        old = old or replace(new, created_at=now, claimed_at=None, stops_at=None)
        self.records[new.id] = replace(
            new,
            created_at=old.created_at,
            updated_at=now,
            claimed_at=(now if old.claimed_at is None else old.claimed_at) if new.sends else None,
            stops_at=old.stops_at if change.stops_in is None else now + change.stops_in,
        )
        if change.event:
            self.journal.append(
                MemoryJournalEntry(new.id, now, change.event, new.state, change.detail or {})
            )
        for payload in (*change.payloads, change.evidence):
            if payload and payload.blob:
                self._blobs[new.id, payload.inline] = payload.blob
        for kind in change.closes:
            self.open_reviews.pop((new.id, kind), None)
        for review in change.opens:
            self.open_reviews[new.id, review.kind] = review
        return True

    async def note(self, record: Record, event: str, detail: dict[str, Any]) -> None:
        self.journal.append(
            MemoryJournalEntry(record.id, self.clock(), event, record.state, detail)
        )

    async def blob(self, id: str, reference: bytes) -> bytes:
        return self._blobs[id, reference]

    async def sent_by(
        self, namespace: str, workflow_id: str | None, sender: str, only_unusual: bool
    ) -> list[str]:
        return [record.id for record in self.records.values() if has_sender(record, sender)]

    async def read_call(self, call: str) -> StepCall:
        return self.step_calls.get(call, StepCall())

    async def change_call(self, call: str, rule: Callable[[StepCall], StepCall]) -> StepCall:
        self.step_calls[call] = rule(self.step_calls.get(call, StepCall()))
        return self.step_calls[call]

    async def declare(self, declared: Sequence[Definition]) -> dict[str, Definition]:
        now = self.clock()
        for definition in declared:
            first, since = self._definitions.get(definition.name, (definition, now))
            policy = definition.policy.following(first.policy)
            self._definitions[definition.name] = replace(first, policy=policy), since
        return {
            name: replace(definition, guarded_for=now - since)
            for name, (definition, since) in self._definitions.items()
        }

    async def status(self) -> StoreStatus:
        marker = self.witnesses[-1] if self.witnesses else None
        return replace(self.known, now=self.clock(), witness=marker)

    async def settle_scope(self, proposal: str) -> str:
        if self.known.scope is None:
            self.known = replace(self.known, scope=proposal)
        return self.known.scope or ""

    async def add_restore_marker(self) -> RestoreMarker:
        self.witnesses.append(
            RestoreMarker(len(self.witnesses) + 1, secrets.token_hex(8), self.clock())
        )
        return self.witnesses[-1]

    async def lacks(self, marker: RestoreMarker) -> bool:
        return marker not in self.witnesses

    async def report_gap(self, committed_at: float, summary: str) -> None:
        if self.known.gap_ended_at is None or self.known.gap_ended_at < committed_at:
            ended_at = max(self.clock(), committed_at)
            self.known = replace(self.known, gap_ended_at=ended_at, gap_is_open=True)
            for id, record in self.records.items():
                if record.state not in SETTLED:
                    self.records[id] = replace(record, revision=record.revision + REVISIONS_SKIPPED)

    async def report_clock_step(self, left_off_at: float) -> None:
        self.known = after_step(self.known, self.clock(), left_off_at)

    async def unrecorded_effects(self) -> frozenset[str]:
        """Return none, because this store is never audited."""
        return frozenset()

    async def add_caller(self, record: Record, caller: Caller) -> None:
        """Do nothing, because this store never purges a record."""

    def transaction(self, **_: object) -> NoReturn:
        raise ConfigurationError("A transactional activity needs a database. Pass `database=`.")
