"""What the operator's API puts together from several reads."""

from typing import Any, Literal

from pydantic import Field

from temporal_once._store.views import (
    Content,
    Entry,
    Finding,
    LogEntry,
    OperationView,
    Review,
    Subject,
    View,
)


class OperationDetail(View):
    operation: OperationView
    timeline: list[Entry]
    reviews: list[Review]
    has_query: bool
    undo: OperationView | None = None
    payloads: dict[str, Content] = Field(default={})
    """If they were asked for: "request", "result" or "refusal", and "checkpoint NAME"."""


class SubjectDetail(View):
    subject: Subject
    log: list[LogEntry | Finding]
    """Oldest first."""
    after: int | None
    """Where the log goes on, or None at its end."""
    reviews: list[Review]


class ReviewDetail(View):
    """A review with its evidence: an operation's timeline, or a subject's deliveries."""

    review: Review
    history: list[Entry]
    operation: OperationDetail | None = None
    refusals: dict[str, str | None] = Field(default={})
    """For each resolution, or each claim's number: why it would be refused now, or None."""
    result_shape: Any = None
    """The fields of a recent result of the same activity, as a pattern for "applied"."""
    subject: Subject | None = None
    claims: list[LogEntry] = Field(default=[])


class Check(View):
    """One of the doctor's findings. Unless it is "ok", the detail says what to do."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


class KeyField(View):
    name: str
    description: str | None
    warning: str | None = None
    """Why its value might differ when the same operation is called again."""


class Declared(View):
    """A guarded activity's declaration. Durations are in seconds."""

    name: str
    key: list[KeyField]
    status_query: str | None
    absent_after: float | None
    provider_dedupes_for: float | None
    retention: float | None
    transactional: bool
    resend_blind: bool
    undoes: str | None
