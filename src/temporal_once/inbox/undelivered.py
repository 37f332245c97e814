"""Judges news that found no running workflow: it is early, harmless, or a contradiction."""

import asyncio
import logging
from collections.abc import Mapping

from sqlalchemy import Connection
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from temporal_once._rules.messages import QUERY_SECONDS
from temporal_once._rules.reviews import ReviewKind, ReviewRequest
from temporal_once._store import outbox
from temporal_once._store.database import Database
from temporal_once._store.inbox_ledger import Ledger
from temporal_once._store.inbox_views import Subject, find_subject
from temporal_once._store.outbox import Message, Told
from temporal_once.inbox.relay import BATCH, RETRY_SECONDS, RPC_TIMEOUT
from temporal_once.inbox.serialization import DataSerializer
from temporal_once.inbox.sources import Source
from temporal_once.inbox.verification import run

logger = logging.getLogger("temporal_once")


class Undelivered:
    def __init__(
        self,
        database: Database,
        client: Client,
        serializer: DataSerializer,
        sources: Mapping[str, Source],
    ) -> None:
        self._database = database
        self._client = client
        self._serializer = serializer
        self._sources = sources
        self._mine = outbox.bounced_from(client.namespace, list(sources))

    async def judge_due(self) -> bool:
        """Judge one batch. False if there was none."""
        if not await self._database.read(lambda c: outbox.has_due(c, self._mine)):
            return False
        taken = await self._database.write(
            lambda connection: outbox.take(connection, self._mine, BATCH, RETRY_SECONDS)
        )
        for result in await asyncio.gather(*map(self._judge, taken), return_exceptions=True):
            if result:
                raise result
        return bool(taken)

    async def _judge(self, message: Message) -> None:
        source, namespace = self._sources[message.source or ""], self._client.namespace
        workflow = await self._describe(message.workflow_id)
        if workflow and workflow.status is WorkflowExecutionStatus.RUNNING:
            return await self._database.write(lambda c: outbox.set_bounced(c, [message], False))
        subject, told = await self._database.read(
            lambda c: (
                find_subject(c, source.name, message.topic),
                outbox.told(c, namespace, message),
            )
        )
        if not subject or (workflow is None and told is None):
            # Not started yet. It will read the subject when it watches.
            return await self._database.write(lambda c: outbox.remove(c, [message]))
        has_missed_news = subject.news > (told or 0)
        contradicts = has_missed_news and await self._contradicts(source, subject, workflow)

        def conclude(connection: Connection) -> None:
            ledger = Ledger(connection, source.name)
            if contradicts and subject.news > (outbox.told(connection, namespace, message) or 0):
                ending = workflow.status.name.lower() if workflow and workflow.status else "closed"
                summary = (
                    f"Workflow {message.workflow_id} ended ({ending}) without learning of the "
                    f"state {subject.state!r}."
                )
                ledger.head(subject.subject).doubt(ReviewKind.CLOSED_WORKFLOW, ledger.now)
                ledger.request_reviews(
                    [ReviewRequest(ReviewKind.CLOSED_WORKFLOW, summary, subject.subject)]
                )
                ledger.save()
            judged = Told(
                source.name, subject.subject, namespace, message.workflow_id, subject.news
            )
            outbox.note_told(connection, [judged])
            outbox.remove(connection, [message])

        return await self._database.write(conclude)

    async def _describe(self, workflow_id: str) -> WorkflowExecutionDescription | None:
        try:
            return await self._client.get_workflow_handle(workflow_id).describe(
                rpc_timeout=RPC_TIMEOUT
            )
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    async def _contradicts(
        self, source: Source, subject: Subject, workflow: WorkflowExecutionDescription | None
    ) -> bool:
        """Yes, unless the source says otherwise. Temporal forgets a workflow after a while."""
        if workflow is None or source.contradicts is None:
            return True
        state = await self._serializer.state_of(subject)
        try:
            async with asyncio.timeout(QUERY_SECONDS):
                return bool(await run(source.contradicts, state, workflow))
        except Exception as error:
            logger.warning("contradicts= of %r raised %s.", source.name, type(error).__name__)
            return True
