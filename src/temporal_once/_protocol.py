"""Every message that passes between a workflow and the plugin's activities.

- A `CallHeader` goes with a call of a guarded activity.
- `FailureMetadata` comes back on that activity's failure.
- A `StatusRequest` goes to its status activity, and a `StatusResponse` comes back.
- `GivenUp` lists the calls that a workflow has gone on without.
- A `SubjectState` brings the inbox's news to a workflow.

Workflow histories hold these messages, so their names and fields must never change. Readers ignore
fields that they do not know, because a newer worker may have written the message.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, FailureError, TimeoutError

HEADER = "temporal-once"
GIVEN_UP_HEADER = "temporal-once-given-up"
WAKE_SIGNAL = "temporal_once.wake"
GIVEN_UP_SIGNAL = "temporal_once.given_up"
SUBJECT_SIGNAL = "temporal_once.subject"
FLAG_ACTIVITY = "temporal_once.flag"
REPORTED_ARGUMENTS = "arguments"  # A report of a given-up call holds its arguments here.
READ_ACTIVITY = "temporal_once.read_subject"
QUERY_ACTIVITY = "temporal_once.query_subject"
# The error type that an inbox activity raises if its worker lacks the source or its status query.
NOT_DECLARED = "NotDeclared"
NO_OPERATION = "00000000-0000-0000-0000-000000000000"  # No operation can have this id.
_STATUS_RESPONSE_KEY = "temporal-once-verdict"
_FAILURE_METADATA_KEY = "temporal_once"

# The plugin's own activities heartbeat, so that Temporal notices a dead worker after this long and
# does not wait for the whole start-to-close timeout.
HEARTBEAT_TIMEOUT = timedelta(seconds=15)
QUERY_SECONDS = 30.0
# A subject's status queries run one at a time, so one may first have to wait for another to end.
QUERY_TIMEOUT = timedelta(seconds=3 * QUERY_SECONDS)
# Once a guarded effect has flagged the given-up calls in its header, the workflow forgets all but
# this many of them. Otherwise every later header would grow without bound.
MOST_CALLS = 50


def status_activity(activity_name: str) -> str:
    return f"{activity_name}.status"


def inbox_queue(task_queue: str) -> str:
    return f"{task_queue}.inbox"


class CallHeader(NamedTuple):
    """Tells the guard how to treat one activity of a call. A plain call's first needs none."""

    call: str = ""
    """Names the call within its run, where the activity's id would not be unique or stable."""
    hand_back: bool = False
    """Whether the first fault ends the activity, so that the workflow asks what became of it."""
    operation: str = ""
    """The operation's id, if it has a record. The guard then sends the request stored there."""
    max_sends: int = 0
    """How often the whole call may send, or 0 for no limit. Attempts that only wait are free."""
    attempts: int = 0
    """How many attempts the call's earlier activities made, so that the numbering goes on."""
    progress: str = ""
    """Their last heartbeat details. These are encoded already, as codecs do not see headers."""
    max_attempts: int = 0
    """The workflow's own limit on attempts, sent with `hand_back` to show an operator's change."""
    age: float = 0.0
    """For an activity with steps, the seconds since the call's first activity was scheduled."""

    def as_header(self) -> dict[str, Payload]:
        return {HEADER: _as_payload(self)}

    @classmethod
    def within(cls, headers: Mapping[str, Payload]) -> "CallHeader | None":
        return cls(**_known(cls, json.loads(headers[HEADER].data))) if HEADER in headers else None


class FailureMetadata(NamedTuple):
    """Shows a workflow that a failure came from the guard, and which operation it is about.

    It travels as the error's last detail. A provider's refusal keeps the details that the user gave
    it, so there the metadata travels on the error's cause.
    """

    activity: str
    operation: str = ""
    refused: bool = False
    undoes: str = ""
    """If an undo found nothing to undo, the original's name. `operation` is then the original's."""
    attempt: int = 0
    handed_back: bool = False
    """Whether the error is non-retryable only so that the workflow decides what comes next."""
    progress: str = ""
    """The attempt's last heartbeat details, as `pack` writes them."""
    waited: bool = False
    """Whether the attempt only waited for a review, and so does not count against the limit."""
    on_doubt: Literal["", "raise", "wait"] = ""
    """It is "raise" if the attempt's retry policy listed `OutcomeUnknown` as non-retryable."""
    has_steps: bool = False
    """Whether the activity has steps. The error's cause may then be one step's, not the call's."""

    def as_detail(self) -> dict[str, Any]:
        return {_FAILURE_METADATA_KEY: _fields_with_values(self)}

    @classmethod
    def on(cls, error: BaseException | None) -> "FailureMetadata | None":
        """Find the metadata on an activity's error, or on its last error before a timeout."""
        while isinstance(error, TimeoutError):
            error = error.cause
        if not isinstance(error, FailureError):
            return None
        if metadata := cls._in_details(error):
            return metadata
        metadata = cls._in_details(error.cause)
        return metadata if metadata and metadata.refused else None

    @classmethod
    def _in_details(cls, error: BaseException | None) -> "FailureMetadata | None":
        last = error.details[-1] if isinstance(error, ApplicationError) and error.details else None
        if not (isinstance(last, dict) and _FAILURE_METADATA_KEY in last):
            return None
        return cls(**_known(cls, last[_FAILURE_METADATA_KEY]))


class StatusRequest(NamedTuple):
    """The first argument of a status activity, which asks what became of a call.

    The call's own arguments follow it, unless the workflow knows that a record holds them.
    """

    may_send: bool
    """Whether the call's retry policy allows another send, if the last one was not applied."""
    age: float
    """How many seconds ago the workflow started the call's latest activity."""
    call: str = ""
    """The call's name. It is empty in a request that release 0.1.0 scheduled."""
    max_sends: int = 0
    """Even without `may_send`, the call may send if it has sent fewer times than this."""
    voids: bool = True
    """Whether a call that may not send closes its key to everyone, or only to its own attempts."""
    operation: str = ""
    hold: bool = False
    """Whether the activity fails while the outcome is unknown, so that Temporal retries it.

    Retries add nothing to the workflow's history, as timers in the workflow would.
    """
    progress: str = ""
    started_event_id: int = 0
    """The event that started the last attempt, if Temporal said that no attempts were left.

    If that attempt's number is below `max_attempts`, an operator has lowered the limit.
    """
    max_attempts: int = 0
    attempts: int = 0
    """How many attempts the call has made, including those that only waited."""

    @classmethod
    def within(cls, argument: dict[str, Any]) -> "StatusRequest":
        return cls(**_known(cls, argument))


class StatusResponse(NamedTuple):
    """What a status activity returns unless it can return the operation's own result."""

    next: Literal["send", "wait", "hold", "replay", "give up"]
    """What the workflow does next. It sets a timer to "wait", and asks with `hold` to "hold"."""
    operation: str = ""
    seconds: float = 0.0
    recorded: bool = False
    """Whether `operation` is the call's own and has a record, so that its id is enough to ask."""
    counts_sends: bool = False
    """Whether the guard enforces `CallHeader.max_sends`, so that Temporal need not set a limit."""
    progress: str = ""
    has_steps: bool = False

    def as_result(self) -> RawValue:
        payload = _as_payload(self)
        payload.metadata[_STATUS_RESPONSE_KEY] = b"1"
        return RawValue(payload)

    @classmethod
    def within(cls, result: RawValue) -> "StatusResponse | None":
        if _STATUS_RESPONSE_KEY not in result.payload.metadata:
            return None
        return cls(**_known(cls, json.loads(result.payload.data)))


class GivenUpCall(NamedTuple):
    """A call that a workflow went on without: it was not applied, or its outcome is unknown.

    It does not hold the call's key, because it travels in headers, which codecs do not encrypt. A
    worker finds the operation by its id, or else from the arguments in the workflow's history.
    """

    activity: str
    task_queue: str
    workflow_id: str
    run_id: str
    operation: str = ""
    scheduled_event_id: int = 0
    """The history event that holds the call's arguments. Only a failure tells the workflow this."""
    activity_id: str = ""
    """Finds that event for a call that has not failed yet."""
    doubt_number: int = 0
    """It is not 0 if the workflow went on without the outcome, as it may after a cancellation.

    The numbers grow within a run, so that a late attempt of one call cannot clear the doubt of a
    later call with the same key.
    """
    local_name: str = ""
    """A local activity's arguments are in no event, so its record is found by the call's name."""
    call_with_steps: str = ""
    """For an activity with steps, the call's name. It stands for the steps that the call sent."""
    is_whole_run: bool = False
    """Whether this is a child workflow whose result was lost. It stands for its last effect."""

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.doubt_number)

    @property
    def is_found_by_arguments(self) -> bool:
        return not (self.operation or self.local_name or self.call_with_steps or self.is_whole_run)


class GivenUp(NamedTuple):
    """A run's given-up calls, as it tells them to activities, children and its parent."""

    calls: Sequence[GivenUpCall] = ()
    runs: Sequence[str] = ()
    """The runs that may make those calls again without a review, with the sender's own id last.

    They are the sender's ancestors and descendants, and the runs that it continues as new.
    """

    def as_json(self) -> dict[str, Any]:
        return {"calls": [list(call) for call in self.calls], "runs": list(self.runs)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "GivenUp":
        known = len(GivenUpCall._fields)
        return cls([GivenUpCall(*call[:known]) for call in fields["calls"]], fields["runs"])


NOTHING_GIVEN_UP = GivenUp()


def given_up_header(given_up: GivenUp) -> dict[str, Payload]:
    return {GIVEN_UP_HEADER: _json_payload(given_up.as_json())}


def given_up_in(headers: Mapping[str, Payload]) -> GivenUp:
    if GIVEN_UP_HEADER not in headers:
        return NOTHING_GIVEN_UP
    return GivenUp.from_json(json.loads(headers[GIVEN_UP_HEADER].data))


@dataclass(frozen=True)
class SubjectState:
    """A subject's last known state. It is provisional while `awaiting_verification`."""

    source: str
    subject: str
    state: str | None = None
    version: int | None = None
    data: Any = None
    awaiting_verification: bool = False
    sequence: int = 0

    def to_message(self) -> dict[str, Any]:
        # The message is plain JSON, which every payload converter can carry. The version goes as
        # text, because some converters would round a very large number.
        return {**vars(self), "version": None if self.version is None else str(self.version)}

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "SubjectState":
        version = message["version"]
        return cls(**{**message, "version": None if version is None else int(version)})


def pack(payloads: Sequence[Payload]) -> str:
    """Write payloads as text, so that they fit in a field of a JSON message."""
    return base64.b64encode(Payloads(payloads=payloads).SerializeToString()).decode()


def unpack(text: str) -> Sequence[Payload]:
    return Payloads.FromString(base64.b64decode(text)).payloads


_Message = CallHeader | FailureMetadata | StatusRequest | StatusResponse


def _as_payload(message: _Message) -> Payload:
    return _json_payload(_fields_with_values(message))


def _fields_with_values(message: _Message) -> dict[str, Any]:
    return {name: value for name, value in message._asdict().items() if value}


def _json_payload(fields: Mapping[str, Any]) -> Payload:
    return Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(fields).encode())


def _known(kind: type[_Message], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in kind._fields}
