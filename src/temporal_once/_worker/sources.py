"""The worker's part of the inbox: reads for workflows, status queries, and undeliverable news."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from sqlalchemy import Connection
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from temporal_once._rules.messages import (
    HEARTBEAT_TIMEOUT,
    NOT_DECLARED,
    QUERY_ACTIVITY,
    QUERY_TIMEOUT,
    READ_ACTIVITY,
    SubjectState,
    inbox_queue,
)
from temporal_once._store import outbox
from temporal_once._store.database import Database
from temporal_once._store.inbox_ledger import Ledger
from temporal_once._store.inbox_views import Subject, find_subject
from temporal_once._worker.background import keep_doing
from temporal_once._worker.inner import bare_client, heartbeating
from temporal_once.errors import ConfigurationError
from temporal_once.inbox.api import Inbox
from temporal_once.inbox.events import InvalidEvent, checked_text
from temporal_once.inbox.relay import OutboxRelay
from temporal_once.inbox.serialization import DataSerializer
from temporal_once.inbox.sources import Source, by_name
from temporal_once.inbox.undelivered import Undelivered
from temporal_once.inbox.verification import SubjectVerifier

logger = logging.getLogger("temporal_once")
QUERIES_AT_ONCE = 32  # for each source, on each worker


def check_sources(sources: Iterable[Source]) -> tuple[Source, ...]:
    named = by_name(sources)
    for source in named.values():
        if not source.versions and not source.query:
            raise ConfigurationError(
                f"Source {source.name!r} has no versions, so only a status query can set its "
                "states. Give query=."
            )
    return tuple(named.values())


@workflow.defn(name="temporal_once.verify_subject")
class VerifySubject:
    """One try of a status query. The store, not this workflow, remembers to try again."""

    @workflow.run
    async def run(self, source: str, subject: str) -> None:
        await workflow.execute_activity(
            QUERY_ACTIVITY,
            args=[source, subject, False],
            schedule_to_close_timeout=QUERY_TIMEOUT,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )


class _Service:
    def __init__(
        self, sources: Mapping[str, Source], database: Database, client: Client, task_queue: str
    ) -> None:
        self._sources = sources
        self._database = database
        self._client = client
        self._task_queue = task_queue
        self._serializer = DataSerializer(client.data_converter, client.namespace)
        self._verifier = SubjectVerifier(database, self._serializer)
        self.relay = OutboxRelay(database, client)
        self.bounces = Undelivered(database, client, self._serializer, sources)
        self.queries: dict[str, set[asyncio.Task[None]]] = {
            name: set() for name, source in sources.items() if source.query
        }

    @activity.defn(name=READ_ACTIVITY)
    async def read_subject(self, source: str, subject: str) -> dict[str, Any]:
        self._declared(source, subject)
        info = activity.info()

        def subscribe(connection: Connection) -> Subject | None:
            # Under the source's lock, a change is either in this read or sees this watcher.
            Ledger(connection, source)
            found = find_subject(connection, source, subject)
            watcher = info.namespace, info.workflow_id or "", found.sequence if found else 0
            outbox.note_told(connection, [outbox.Told(source, subject, *watcher)])
            return found

        found = await self._database.write(subscribe)
        state = await self._serializer.state_of(found) if found else SubjectState(source, subject)
        return state.to_message()

    @activity.defn(name=QUERY_ACTIVITY)
    async def query_subject(
        self, source: str, subject: str, for_watcher: bool = True
    ) -> dict[str, Any] | None:
        declared = self._declared(source, subject)
        if not declared.query:
            raise _not_declared(f"Source {source!r} has no status query to poll. Give query=.")
        await heartbeating(self._verifier.query(declared, subject))
        state = await self.read_subject(source, subject) if for_watcher else None
        self.relay.hurry()
        return state

    async def start_due_queries(self) -> bool:
        started = False
        for source, running in self.queries.items():
            if room := QUERIES_AT_ONCE - len(running):
                for subject in await self._verifier.take_due(source, room):
                    task = asyncio.create_task(self._verify(source, subject))
                    running.add(task)
                    task.add_done_callback(running.discard)
                    started = True
        return started

    async def _verify(self, source: str, subject: str) -> None:
        try:
            await self._client.execute_workflow(
                VerifySubject.run,
                args=[source, subject],
                id=f"temporal-once/{source}/{uuid.uuid4()}",
                task_queue=self._task_queue,
                execution_timeout=2 * QUERY_TIMEOUT,
            )
        except Exception as error:
            logger.warning(
                "The status query of %r for %r will be retried: %s", source, subject, error
            )

    def _declared(self, source: str, subject: str) -> Source:
        if source not in self._sources:
            raise _not_declared(f"The worker has no source {source!r}. Add it to sources=.")
        try:
            checked_text("subject", subject)
        except InvalidEvent as error:
            raise _not_declared(str(error)) from None
        return self._sources[source]


def _not_declared(message: str) -> ApplicationError:
    return ApplicationError(message, type=NOT_DECLARED, non_retryable=True)


@asynccontextmanager
async def serve_sources(
    sources: Iterable[Source], database: Database, client: Client, task_queue: str
) -> AsyncIterator[None]:
    """Serve the sources on a task queue of their own, so that the user's is left as it was."""
    inbox = Inbox(database, sources=sources, client=client)
    await inbox.open()
    service = _Service(inbox.sources, database, client, inbox_queue(task_queue))
    worker = Worker(
        bare_client(client),
        task_queue=inbox_queue(task_queue),
        workflows=[VerifySubject],
        activities=[service.read_subject, service.query_subject],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,  # no sticky queue, on which a stopped worker would strand tasks
    )
    async with worker:
        loops = [
            asyncio.create_task(keep_doing("Starting status queries", service.start_due_queries)),
            asyncio.create_task(keep_doing("Judging undelivered news", service.bounces.judge_due)),
        ]
        try:
            yield
        finally:
            await _cancel(loops)
            await _cancel([task for running in service.queries.values() for task in running])
    await service.relay.drain()


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
