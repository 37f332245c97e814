"""What each page's forms do. An action returns the name of the notice to show."""

from typing import Any

from starlette.requests import Request

from temporal_once.console.pages import number
from temporal_once.inbox import Snapshot
from temporal_once.operator import DecisionRefused, Operator, wording
from temporal_once.operator.contents import parse_json

Form = dict[str, str]


async def on_operation(operator: Operator, request: Request, form: Form) -> str:
    id = request.path_params["id"]
    if form.get("action") == "recheck":
        return await _recheck(operator, id)
    await operator.reopen(id, **_signature(form))
    return "reopened"


async def on_subject(operator: Operator, request: Request, form: Form) -> str:
    query = request.query_params
    await operator.recheck_subject(query.get("source", ""), query.get("subject", ""))
    return "requeried"


async def on_review(operator: Operator, request: Request, form: Form) -> str:
    review = await operator.review(number(request.path_params["id"]))
    if form.get("action") == "recheck":
        if review.operation:
            return await _recheck(operator, review.operation)
        await operator.recheck_subject(review.source or "", review.subject or "")
        return "requeried"
    decision: Any = form.get("decision")
    if not decision:
        raise DecisionRefused("Choose a decision.")
    if review.subject is None:
        typed = form.get("result", "").strip() if decision == "applied" else ""
        result = {"result": parse_json("result", typed)} if typed else {}
        await operator.resolve(
            review.id, decision, **_signature(form), **result, any_shape="any_shape" in form
        )
    else:
        await operator.resolve_subject(review.id, **_signature(form), **_truth(decision, form))
    return "resolved"


async def _recheck(operator: Operator, operation: str) -> str:
    if not await operator.recheck(operation):
        raise DecisionRefused(wording.NOTHING_TO_ASK)
    return "rechecked"


def _signature(form: Form) -> dict[str, Any]:
    seen = number(form.get("seen", ""))
    return {"seen": seen, "by": form.get("by", ""), "reason": form.get("reason", "")}


def _truth(decision: str, form: Form) -> dict[str, Any]:
    if decision == "keep":
        return {}
    if decision != "replace":
        return {"claim": number(decision)}
    state, version, data = (form.get(name, "").strip() for name in ("state", "version", "data"))
    return {
        "state": Snapshot(
            state, number(version) if version else None, parse_json("data", data) if data else None
        )
    }
