"""Pages of operations by their state as people see it, which can be ahead of the stored one."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from sqlalchemy import Connection, select

from temporal_once._rules.states import UNANSWERED, State
from temporal_once._store import search
from temporal_once._store.expressions import Now
from temporal_once._store.views import OperationView, Page


def page(connection: Connection, wanted: search.Filter, before: int | None, limit: int) -> Page:
    """A record whose lease has ended is in doubt, and the age of a doubt is its own."""
    if wanted.state not in UNANSWERED:
        return search.page(connection, wanted, before, limit)
    if wanted.state == State.RUNNING:
        found = (o for o in _walk(connection, wanted, before, limit) if o.state is State.RUNNING)
    else:
        now = connection.execute(select(Now())).scalar_one()
        ageless = replace(wanted, older_than=None, newer_than=None)
        stored = [_walk(connection, replace(ageless, state=s), before, limit) for s in UNANSWERED]
        newest_first = heapq.merge(*stored, key=lambda operation: -operation.serial)
        found = (o for o in newest_first if _is_in_doubt_for(o, wanted, now))
    # One that changes state between two reads can be found twice.
    listed = list({o.serial: o for o in islice(found, limit + 2)}.values())
    more = listed[limit - 1].serial if len(listed) > limit else None
    return Page(operations=listed[:limit], before=more)


def _walk(
    connection: Connection, wanted: search.Filter, before: int | None, size: int
) -> Iterator[OperationView]:
    while True:
        found = search.page(connection, wanted, before, max(size, 100))
        yield from found.operations
        if (before := found.before) is None:
            return


def _is_in_doubt_for(operation: OperationView, wanted: search.Filter, now: float) -> bool:
    if operation.in_doubt_since is None:
        return False
    age = now - operation.in_doubt_since.timestamp()
    return (wanted.older_than is None or age >= wanted.older_than.total_seconds()) and (
        wanted.newer_than is None or age <= wanted.newer_than.total_seconds()
    )
