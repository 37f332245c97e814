"""The half of the operator's API that changes nothing."""

from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial
from typing import Any, Self

from sqlalchemy import func, select
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

from temporal_once._guard.payloads import TEMPORAL_PAYLOAD_LIMIT, Payloads
from temporal_once._rules.record import Definition, Record
from temporal_once._store import definitions, tables
from temporal_once._store.database import DatabaseLike
from temporal_once._store.reviews import IS_OPEN
from temporal_once._store.store import SqlStore
from temporal_once.inbox import Inbox
from temporal_once.operator import queries, search, statistics
from temporal_once.operator.contents import Contents
from temporal_once.operator.search import Filter
from temporal_once.operator.subjects import Subjects
from temporal_once.operator.views import (
    Entry,
    Interval,
    NoSuchItem,
    OperationDetail,
    OperationView,
    Overview,
    Page,
    Review,
    SubjectDetail,
    SubjectView,
)

_LARGEST_PAGE = 1_000


class Reader:
    def __init__(
        self, database: DatabaseLike, *, data_converter: DataConverter = pydantic_data_converter
    ) -> None:
        self._store = SqlStore(database)
        self._database = self._store.database
        self._payloads = Payloads(self._store, data_converter, TEMPORAL_PAYLOAD_LIMIT)
        self._contents = Contents(self._store, self._payloads.serializers)
        self._data_converter = data_converter
        self._inbox = Inbox(self._database, data_converter=data_converter, create=False)
        self._subjects = Subjects(self._database, self._inbox)

    async def __aenter__(self) -> Self:
        try:
            await self._store.open(create=False)
        except BaseException:
            await self._store.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()

    async def page(self, wanted: Filter, *, before: int | None = None, limit: int = 50) -> Page:
        """One bounded read, newest first."""
        size = max(1, min(limit, _LARGEST_PAGE))
        return await self._database.read(
            partial(search.page, wanted=wanted, before=before, limit=size)
        )

    async def pages(
        self, wanted: Filter, *, before: int | None = None, limit: int = 100
    ) -> AsyncIterator[Page]:
        """As many pages as it takes to find `limit` operations, or to reach the oldest."""
        while limit > 0:
            page = await self.page(wanted, before=before, limit=limit)
            yield page
            before, limit = page.before, limit - len(page.operations)
            if before is None:
                return

    async def operations(
        self, *, before: int | None = None, limit: int = 100, **wanted: Any
    ) -> list[OperationView]:
        """Newest first. The other keywords are those of `Filter`."""
        pages = self.pages(Filter(**wanted), before=before, limit=limit)
        return [operation async for page in pages for operation in page.operations]

    async def show(self, operation: str, *, payloads: bool = False) -> OperationDetail:
        """An operation and its history. `payloads` decodes its request, result and evidence."""
        # The view is read first, so its revision never covers something that is not shown.
        view = await self._database.read(lambda c: queries.operation(c, operation))
        rows, reviews, undo = await self._database.read(
            lambda c: (
                queries.journal_of(c, view.serial),
                queries.list_reviews(c, tables.reviews.c.operation == view.id),
                view.undo and queries.list_operations(c, tables.operations.c.id == view.undo),
            )
        )
        record = await self._record(view.id) if payloads else None
        timeline = []
        for row in rows:
            evidence = record and row.evidence and await self._contents.read(record, row.evidence)
            timeline.append(Entry.model_validate(row._asdict() | {"evidence": evidence or None}))
        definition = (await self.definitions()).get(view.name)
        return OperationDetail(
            operation=view,
            timeline=timeline,
            reviews=reviews,
            has_query=bool(definition and definition.policy.has_query),
            undo=undo[0] if undo else None,
            payloads=await self._contents.of(record) if record else {},
        )

    async def reviews(
        self,
        *,
        include_closed: bool = False,
        kind: str | None = None,
        after: int = 0,
        limit: int | None = None,
    ) -> list[Review]:
        """Of operations and of subjects, oldest first. `after` is the id of the last one seen."""
        which = [tables.reviews.c.id > max(0, min(after, queries.LARGEST_ID))]
        which += [] if include_closed else [IS_OPEN]
        which += [tables.reviews.c.kind == kind] if kind else []
        return await self._database.read(lambda c: queries.list_reviews(c, *which, limit=limit))

    async def count_reviews(self) -> int:
        """How many are open."""
        query = select(func.count()).where(IS_OPEN)
        return await self._database.read(lambda c: c.execute(query).scalar_one())

    async def review(self, review: int) -> Review:
        return await self._database.read(lambda c: queries.review(c, review))

    async def review_history(self, review: int) -> list[Entry]:
        return await self._database.read(lambda c: queries.history(c, review))

    async def subjects(self, name: str, *, limit: int = 20) -> list[SubjectView]:
        """In any source: the subject of this name, and those below it, such as `name/parcel`."""
        return await self._subjects.search(name.strip(), limit)

    async def subject(self, source: str, subject: str, *, after: int = 0) -> SubjectDetail:
        return await self._subjects.detail(source, subject, max(0, min(after, queries.LARGEST_ID)))

    async def overview(self) -> Overview:
        return await self._database.read(statistics.overview)

    async def doubts(self, span: timedelta, *, intervals: int = 24) -> list[Interval]:
        """Doubts opened and settled in the last `span`."""
        return await self._database.read(lambda c: statistics.doubts(c, span, intervals))

    async def definitions(self) -> dict[str, Definition]:
        """What workers have declared, by the operation's name."""
        return await self._database.read(definitions.load)

    async def _record(self, id: str) -> Record:
        record = await self._store.read(id)
        if record is None:
            raise NoSuchItem(f"There is no operation {id}.")
        return record
