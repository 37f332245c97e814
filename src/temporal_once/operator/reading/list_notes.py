"""Adds to a page of operations what a state alone would hide: related reviews, and why in doubt."""

from temporal_once._store.db.database import Connection, Database
from temporal_once._store.queries import related
from temporal_once._store.queries.operation_views import journal_of
from temporal_once._store.row_views import Entry, OperationView, Page
from temporal_once.operator.reading import timeline
from temporal_once.operator.reading.details import Details


async def added_to(page: Page, database: Database, details: Details) -> Page:
    views = page.operations
    if not views:
        return page
    # Results are decoded only if a subject that they name could have a review.
    has_subjects = await database.read(related.any_of_a_subject)
    in_result = await details.ids_in_results([view.id for view in views]) if has_subjects else {}

    def read(connection: Connection) -> list[OperationView]:
        linked = related.subjects_of(connection, views, in_result) if has_subjects else {}
        covering = related.covering_reviews(connection, [view.id for view in views])
        around = related.open_reviews_around(connection, views, linked, covering)
        disputed = related.disputed(connection, views, linked)
        return [
            view.model_copy(
                update={
                    "related_reviews": around[view.id],
                    "was_disputed": view.id in disputed,
                    "doubt_reason": _doubt_reason(connection, view),
                }
            )
            for view in views
        ]

    return Page(operations=await database.read(read), before=page.before)


def _doubt_reason(connection: Connection, view: OperationView) -> str | None:
    if view.in_doubt_since is None:
        return None
    rows = journal_of(connection, view.serial)
    return timeline.why_in_doubt(
        [Entry.model_validate(row._asdict() | {"evidence": None}) for row in rows]
    )
