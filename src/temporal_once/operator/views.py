"""What an operator reads. Only `Content` holds a payload."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Json, computed_field

from temporal_once._rules.keys import generation_id
from temporal_once._rules.reviews import ReviewKind
from temporal_once._rules.states import State


class NoSuchItem(LookupError):
    """No operation, review or subject has this id."""


class _View(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)


class OperationView(_View):
    serial: int
    """Its place in the order of creation. Pass it as `before` to list older operations."""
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
    under_review: bool
    unattended: bool
    """It is unsettled, and no sweeper has come for it long after it fell due."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reference(self) -> str:
        """The id that the provider was given. It differs from `id` after a reopening."""
        return generation_id(self.id, self.generation)


class Page(_View):
    operations: list[OperationView]
    before: int | None
    """Where the next page begins, or None at the end. A page can be short and not be the last."""


class Content(_View):
    """A stored request, result or piece of evidence."""

    value: Any = None
    unreadable: str | None = None
    """Why there is no value, which is usually that the workers' codec is missing."""


class Entry(_View):
    """A line of an operation's journal, or of a review's history."""

    at: datetime
    event: str
    detail: Json[dict[str, Any]] | None
    state: State | None = None
    revision: int | None = None
    evidence: Content | None = None


class Review(_View):
    id: int
    kind: ReviewKind
    summary: str
    operation: str | None
    name: str | None
    key: Json[dict[str, str]] | None
    revision: int | None
    """Of its operation or subject, when this was read. Pass it to `resolve` as `seen`."""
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
    has_query: bool
    undo: OperationView | None = None
    payloads: dict[str, Content] = {}
    """If they were asked for: "request", "result" or "refusal", and "checkpoint NAME"."""


class SubjectView(_View):
    source: str
    subject: str
    version: int | None
    state: str | None
    awaiting_verification: bool
    open_reviews: int
    revision: int
    namespace: str | None
    workflow_id: str | None
    data: Content | None = None


class Delivery(_View):
    number: int
    at: datetime
    id: str
    subject: str
    version: int | None
    state: str
    decision: str
    reason: str
    data: Content | None = None


class FindingView(_View):
    """A status query's answer about a subject, or with `decided_by`, a person's."""

    at: datetime
    version: int | None
    state: str | None
    outcome: str
    decided_by: str | None
    reason: str | None
    data: Content | None = None


class SubjectDetail(_View):
    subject: SubjectView
    log: list[Delivery | FindingView]
    """Oldest first."""
    after: int | None
    """Where the log goes on, or None at its end."""
    reviews: list[Review]


class ReviewDetail(_View):
    """A review with its evidence: an operation's timeline, or a subject's deliveries."""

    review: Review
    history: list[Entry]
    operation: OperationDetail | None = None
    refusals: dict[str, str | None] = {}
    """For each resolution, or each claim's number: why it would be refused now, or None."""
    result_shape: Any = None
    """The fields of a recent result of the same activity, as a pattern for "applied"."""
    subject: SubjectView | None = None
    claims: list[Delivery] = []


class Overview(_View):
    states: dict[State, int]
    estimated: bool
    """The count of `succeeded` rests on a sample. The others are always exact."""
    open_reviews: int
    oldest_doubt_seconds: float
    outbox_messages: int
    outbox_lag_seconds: float
    first_at: datetime | None


class Interval(_View):
    """How many operations entered `in_doubt`, and how many left it."""

    start: datetime
    opened: int
    settled: int


class Check(_View):
    """One of the doctor's findings. Unless it is "ok", the detail says what to do."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


class KeyField(_View):
    name: str
    description: str | None
    warning: str | None = None
    """Why its value might differ when the same operation is called again."""


class Declared(_View):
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
