"""From events to committed decisions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection

from temporal_once._rules.notifications import (
    Decision,
    Notification,
    Reason,
    mark_names,
    next_delta,
    receive,
)
from temporal_once._store.batching import Batcher
from temporal_once._store.database import Database
from temporal_once._store.inbox_bulk import insert_rows, reserve_numbers
from temporal_once._store.inbox_ledger import Ledger, version_text
from temporal_once._store.inbox_operations import as_operation_id, notify
from temporal_once._store.inbox_tables import deliveries
from temporal_once._store.inbox_views import find_subject
from temporal_once.inbox.events import (
    MAX_SOURCE_BYTES,
    Event,
    InvalidEvent,
    Receipt,
    as_event,
    checked_data,
    checked_text,
    checked_version,
)
from temporal_once.inbox.serialization import DataSerializer
from temporal_once.inbox.sources import Source

_LOG_COLUMNS = [column.name for column in deliveries.c]
_CALLS_IN_A_COMMIT = 200


class Prepared(msgspec.Struct, gc=False):
    """An event after the user's functions and codec, which never run inside a transaction."""

    source: str
    event: Notification
    data: Any
    serialized: bytes
    workflow_id: str | None
    operation: str | None


class Folded(NamedTuple):
    """What a subject's data becomes with each next delta, if it is still at `sequence`."""

    sequence: int
    data: dict[str, bytes]  # by the delta's digest


class _Overtaken(Exception):
    """Another receiver moved a subject after its deltas were folded."""


class Intake:
    def __init__(
        self, database: Database, serializer: DataSerializer, sources: Mapping[str, Source]
    ) -> None:
        self._database = database
        self._serializer = serializer
        self._sources = sources
        self._batcher = Batcher(self._flush, database.is_down, limit=_CALLS_IN_A_COMMIT)

    async def prepare(self, given: Event | Mapping[str, Any]) -> Prepared:
        event = as_event(given)
        name = checked_text("source", event.source, MAX_SOURCE_BYTES)
        id, subject = checked_text("id", event.id), checked_text("subject", event.subject)
        state, data = checked_text("state", event.state), checked_data(event.data)
        workflow_id = operation = None
        if source := self._sources.get(name):
            version, workflow_id = source.version_of(event.version), source.workflow_of(subject)
            operation = source.operation and source.call("operation", event)
        else:
            version = None if event.version is None else checked_version(event.version)
        digest = (await self._serializer.digester(self._database))(subject, version, state, data)
        return Prepared(
            name,
            Notification(id, subject, version, state, digest),
            data,
            await self._serializer.serialize(data, workflow_id),
            workflow_id,
            as_operation_id(operation) if operation else None,
        )

    async def commit(self, batch: list[Prepared]) -> list[Receipt]:
        """Decide on the batch in order, in one transaction."""
        return await self._batcher.submit(batch) if batch else []

    async def drain(self) -> None:
        await self._batcher.drain()

    async def _flush(self, calls: list[list[Prepared]]) -> list[list[Receipt]]:
        batch = [item for call in calls for item in call]
        while True:
            folds = await self._fold(batch)
            try:
                receipts = iter(await self._database.write(partial(self._write, batch, folds)))
            except _Overtaken:
                continue
            return [list(islice(receipts, len(call))) for call in calls]

    async def _fold(self, batch: list[Prepared]) -> dict[tuple[str, str], Folded]:
        chains = defaultdict(list)
        for item in batch:
            if (source := self._sources.get(item.source)) and source.deltas:
                chains[item.source, item.event.subject].append(item)
        if not chains:
            return {}
        stored = await self._database.read(lambda c: [find_subject(c, *key) for key in chains])
        folds = {}
        for (key, chain), found in zip(chains.items(), stored, strict=True):
            version = found.version if found else None
            data = await self._serializer.deserialize(found.serialized) if found else None
            folds[key] = Folded(found.sequence if found else 0, {})
            for item in chain:
                # A second delta of one version is never applied, so only the first is folded.
                if item.event.version == next_delta(version):
                    merged = self._sources[item.source].call("deltas", data, deepcopy(item.data))
                    version, data = item.event.version, checked_data(merged)
                    serialized = await self._serializer.serialize(data, item.workflow_id)
                    folds[key].data[item.event.digest] = serialized
        return folds

    def _write(
        self, batch: list[Prepared], folds: Mapping[tuple[str, str], Folded], connection: Connection
    ) -> list[Receipt]:
        names = sorted({item.source for item in batch})
        ledgers = {name: self._ledger(connection, name, batch) for name in names}
        for (name, subject), folded in folds.items():
            if ledgers[name].heads[subject].sequence != folded.sequence:
                raise _Overtaken
        receipts, log, named = [], [], defaultdict(list)
        numbers = reserve_numbers(connection, deliveries.c.number, len(batch))
        for number, item in zip(numbers, batch, strict=True):
            ledger, event = ledgers[item.source], item.event
            decision, reason, reviews = receive(
                ledger.rules, ledger.heads, ledger.marks, event, number, ledger.now
            )
            if reviews:
                ledger.request_reviews(reviews)
            if reason is Reason.NEWER_VERSION:
                fold = folds.get((item.source, event.subject))
                ledger.data[event.subject] = fold.data[event.digest] if fold else item.serialized
            if item.workflow_id:
                ledger.workflows[event.subject] = self._serializer.namespace, item.workflow_id
            if item.operation and decision is not Decision.DUPLICATE:
                about = {"source": item.source, "subject": event.subject, "id": event.id}
                named[item.operation].append({**about, "state": event.state, "delivery": number})
            receipts.append(Receipt(item.source, event.id, event.subject, decision, reason))
            content = event.id, event.subject, version_text(event.version), event.state
            log.append(
                (
                    number,
                    ledger.now,
                    item.source,
                    *content,
                    decision.value,
                    reason.value,
                    item.serialized,
                )
            )
        insert_rows(connection, deliveries, _LOG_COLUMNS, log)
        for ledger in ledgers.values():
            ledger.save()
        notify(connection, named, max(ledger.now for ledger in ledgers.values()))
        return receipts

    def _ledger(self, connection: Connection, name: str, batch: Sequence[Prepared]) -> Ledger:
        ledger = Ledger(connection, name)
        if source := self._sources.get(name):
            ledger.rules = source.rules
        elif ledger.rules.deltas or ledger.rules.own_versions:
            raise InvalidEvent(
                f"Source {name!r} is declared with deltas or its own versions, which need your "
                "code. Pass its declaration: sources= in Python, --sources on the command line."
            )
        events = [item.event for item in batch if item.source == name]
        ledger.load_marks([mark for event in events for mark in mark_names(event)])
        ledger.load_heads(_subjects(events) | _subjects(ledger.marks.values()))
        return ledger


def _subjects(items: Iterable[Any]) -> set[str]:
    return {item.subject for item in items}
