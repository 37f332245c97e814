"""What an operator reads. Nothing here holds a payload."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Json

from temporal_once.rules.record import State


class NoSuchItem(LookupError):
    """No operation or review has this id."""


class _View(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)


class OperationView(_View):
    id: str
    name: str
    key: Json[dict[str, str]]
    state: State
    revision: int
    generation: int
    sends: int
    namespace: str
    task_queue: str
    workflow_id: str | None
    undo: str | None
    request_size: int
    result_size: int
    created_at: datetime
    updated_at: datetime


class Entry(_View):
    """A line of an operation's journal, or of a review's history."""

    at: datetime
    event: str
    detail: Json[dict[str, Any]] | None
    state: State | None = None
    revision: int | None = None


class Review(_View):
    id: int
    kind: str
    summary: str
    operation: str | None
    revision: int | None
    """The operation's revision when this was read. Pass it to `resolve` as `seen`."""
    source: str | None
    subject: str | None
    opened_at: datetime
    closed_at: datetime | None
    resolution: str | None
    closed_by: str | None
    reason: str | None


class OperationDetail(_View):
    operation: OperationView
    timeline: list[Entry]
    reviews: list[Review]
