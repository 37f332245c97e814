"""A transaction that an operation's record shares with its activity's own statements."""

from contextlib import AsyncExitStack
from typing import Any

from sqlalchemy import Connection

from temporal_once._rules.record import Change
from temporal_once._store.database import Database, Session
from temporal_once._store.writing import write_changes


class SharedTransaction:
    def __init__(self, database: Database, sync: bool) -> None:
        database.engine(sync=sync)
        self._database, self._sync, self._stack = database, sync, AsyncExitStack()
        self._session: Session | None = None
        self.connection: Any = None

    async def claim(self, change: Change) -> bool:
        if self._session is None:
            self._session = await self._stack.enter_async_context(
                self._database.session(sync=self._sync)
            )
            self.connection = self._session.connection
        await self._session.run(Connection.rollback)
        return await self._session.run(lambda c: write_changes(c, [change])) == [True]

    async def commit(self, change: Change) -> bool:
        assert self._session
        if written := await self._session.run(lambda c: write_changes(c, [change])) == [True]:
            await self._session.run(Connection.commit)
        return written

    async def close(self) -> None:
        await self._stack.aclose()
