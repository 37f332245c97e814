"""Sends what is in the outbox to workflows."""

import asyncio
import logging
from collections import defaultdict
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from temporal_once._rules.messages import SUBJECT_SIGNAL, WAKE_SIGNAL
from temporal_once._store import outbox
from temporal_once._store.database import Database
from temporal_once._store.inbox_views import Subject, find_subject
from temporal_once._store.outbox import Message, Told
from temporal_once.inbox.serialization import DataSerializer

logger = logging.getLogger("temporal_once")
BATCH = 100
RPC_TIMEOUT = timedelta(seconds=4)
RETRY_SECONDS = 5.0


class OutboxRelay:
    """Any number may serve one namespace at once."""

    def __init__(self, database: Database, client: Client) -> None:
        self._database = database
        self._client = client
        self._serializer = DataSerializer(client.data_converter, client.namespace)
        self._mine = outbox.to_send(client.namespace)
        self._task: asyncio.Task[None] | None = None
        self._more = False

    async def has_work(self) -> bool:
        return await self._database.read(lambda c: outbox.has_due(c, self._mine))

    async def deliver(self) -> int:
        """Send one batch, and return its size. What fails falls due again by itself."""
        taken = await self._database.write(self._take)
        if not taken:
            return 0
        sends = (self._send(messages[0], subject) for messages, subject in taken)
        results = await asyncio.gather(*sends, return_exceptions=True)
        done: list[Message] = []
        bounced: list[Message] = []
        told = []
        for (messages, subject), arrived in zip(taken, results, strict=True):
            if isinstance(arrived, BaseException):
                continue
            # Word of a subject that finds no workflow may contradict one that has closed.
            (bounced if subject and not arrived else done).extend(messages)
            if subject and arrived:
                to = self._client.namespace, messages[0].workflow_id
                told.append(Told(subject.source, subject.subject, *to, subject.sequence))

        def finish(connection: Connection) -> None:
            outbox.note_told(connection, told)
            outbox.remove(connection, done)
            outbox.set_bounced(connection, bounced, True)

        await self._database.write(finish)
        if errors := [result for result in results if isinstance(result, BaseException)]:
            logger.warning("%d signals failed and will be sent again: %s", len(errors), errors[0])
        return sum(len(messages) for messages, _ in taken)

    def hurry(self) -> None:
        """Deliver in the background, now. A worker's relay makes up for any failure."""
        self._more = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._deliver_all())

    async def drain(self) -> None:
        if self._task:
            await self._task

    async def _deliver_all(self) -> None:
        try:
            while self._more:
                self._more = False
                if await self.deliver() == BATCH:
                    self._more = True
        except Exception as error:
            logger.warning("Signals are left for a worker to send: %s", error)

    def _take(self, connection: Connection) -> list[tuple[list[Message], Subject | None]]:
        # A signal carries the subject as it is now, so one serves all messages about it.
        alike = defaultdict(list)
        for message in outbox.take(connection, self._mine, BATCH, RETRY_SECONDS):
            alike[message.workflow_id, message.source, message.topic].append(message)
        return [
            (messages, find_subject(connection, source, topic) if source else None)
            for (_, source, topic), messages in alike.items()
        ]

    async def _send(self, message: Message, subject: Subject | None) -> bool:
        """False if the workflow is closed or missing."""
        signal = SUBJECT_SIGNAL if subject else WAKE_SIGNAL
        argument: Any = (
            (await self._serializer.state_of(subject)).to_message() if subject else message.topic
        )
        workflow = self._client.get_workflow_handle(message.workflow_id)
        try:
            await workflow.signal(signal, argument, rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True
