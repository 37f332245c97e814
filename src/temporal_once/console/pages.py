"""What each page reads."""

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request

from temporal_once.console.plot import plot
from temporal_once.operator import Filter, Operator, State, wording

PAGE = 50
_ON_OVERVIEW = 5
_SPANS = {"5m": 30, "1h": 30, "24h": 24, "7d": 28}  # and how many intervals each is cut into


class View(NamedTuple):
    template: str
    context: dict[str, Any]


async def overview(operator: Operator, request: Request) -> View:
    totals = await operator.overview()
    span = request.query_params.get("span", "")
    if span not in _SPANS:
        lifetime = datetime.now(UTC) - totals.first_at if totals.first_at else timedelta(0)
        span = next((s for s in ("5m", "1h") if lifetime < wording.parse_duration(s)), "24h")
    doubts = await operator.doubts(wording.parse_duration(span), intervals=_SPANS[span])
    return View(
        "overview",
        {
            "totals": totals,
            "span": span,
            "spans": _SPANS,
            "plot": plot(doubts),
            "reviews": await operator.reviews(limit=_ON_OVERVIEW),
            "latest": await operator.operations(limit=_ON_OVERVIEW),
        },
    )


async def operations(operator: Operator, request: Request) -> View:
    query = {name: value for name, value in request.query_params.items() if value.strip()}
    try:
        ages = {
            name: wording.parse_duration(query[name])
            for name in ("older_than", "newer_than")
            if name in query
        }
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
    if query.get("state", State.OPEN) not in list(State):
        raise HTTPException(400, f"The state must be one of {', '.join(State)}.")
    search, before = query.get("q"), number(query.get("before", "0")) or None
    wanted = Filter(
        search=search,
        state=query.get("state"),
        name=query.get("name"),
        tenant=query.get("tenant"),
        workflow=query.get("workflow"),
        older_than=ages.get("older_than"),
        newer_than=ages.get("newer_than"),
    )
    return View(
        "operations",
        {
            "query": query,
            "page": await operator.page(wanted, before=before, limit=PAGE),
            "names": sorted(await operator.definitions()),
            "subjects": await operator.subjects(search) if search and not before else [],
        },
    )


async def operation(operator: Operator, request: Request) -> View:
    detail = await operator.show(request.path_params["id"], payloads=True)
    return View("operation", {"detail": detail})


async def reviews(operator: Operator, request: Request) -> View:
    query = request.query_params
    found = await operator.reviews(
        include_closed="all" in query, after=number(query.get("after", "0")), limit=PAGE + 1
    )
    return View("reviews", {"reviews": found[:PAGE], "more": len(found) > PAGE})


async def review(operator: Operator, request: Request) -> View:
    detail = await operator.show_review(number(request.path_params["id"]))
    following = await operator.reviews(after=detail.review.id, limit=1)
    return View("review", {"detail": detail, "following": next(iter(following), None)})


async def subject(operator: Operator, request: Request) -> View:
    query = request.query_params
    detail = await operator.subject(
        query.get("source", ""), query.get("subject", ""), after=number(query.get("after", "0"))
    )
    return View("subject", {"detail": detail})


async def missing(operator: Operator, request: Request) -> View:
    raise HTTPException(404, "There is no such page.")


def number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise HTTPException(400, f"{text[:40]!r} is not a whole number.") from None
