import asyncio
import inspect
import socket
from datetime import timedelta

import pytest
from temporalio import activity

from temporal_once import guarded
from temporal_once.http import AsyncClient, Client
from temporal_once.operator import Operator
from temporal_once.testing import OnceEnvironment
from tests.http.wire import Wire


@pytest.fixture
async def wire():
    async with Wire() as wire:
        yield wire


@pytest.fixture
def refusing():
    """The address of a port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


class Rig:
    """Runs calls of either client as the body of a guarded activity."""

    def __init__(self, kind, url, database, stack):
        self._kind, self._url, self._database, self._stack = kind, url, database, stack

    def client(self, **options):
        client = self._kind(self._url, trust_env=False, **options)
        if self._kind is Client:
            self._stack.push_async_callback(asyncio.to_thread, client.close)
        else:
            self._stack.push_async_callback(client.aclose)
        return client

    async def attempt(self, *calls, key="order-1", seconds=60, swallow=()):
        """The last reply's status, or the error that the body ended with."""
        raised = []

        def note(error):
            raised.append(error)
            if not isinstance(error, swallow) or len(raised) == len(calls):
                raise error

        def in_thread(order: str) -> int:
            for call in calls:
                try:
                    response = call()
                except Exception as error:
                    note(error)
            return response.status_code

        async def in_task(order: str) -> int:
            for call in calls:
                try:
                    response = await call()
                except Exception as error:
                    note(error)
            return response.status_code

        body = in_thread if self._kind is Client else in_task
        pay = guarded(key="order")(activity.defn(name="pay")(body))
        environment = OnceEnvironment(database=self._database, timeout=timedelta(seconds=seconds))
        try:
            if inspect.iscoroutinefunction(body):
                return await environment.run(pay, key)
            return await asyncio.to_thread(environment.run, pay, key)
        except Exception as error:
            self.seen_by_temporal = error
            return raised[-1] if raised else error

    async def operations(self):
        async with Operator(self._database) as operator:
            return await operator.operations(name="pay")

    async def states(self):
        return sorted(operation.state for operation in await self.operations())


@pytest.fixture(params=[AsyncClient, Client])
def rig(request, wire, sqlite_url, stack):
    return Rig(request.param, wire.url, sqlite_url, stack)
