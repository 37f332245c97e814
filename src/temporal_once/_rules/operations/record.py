"""An operation's record, and the changes that rules propose to it.

Times are seconds on the database's clock. A `Record` is a snapshot, and rules take its `read_at` as
the present. They propose durations, which the store turns into times when it writes.
"""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from temporal_once._rules.result_schema import ResultType
from temporal_once._rules.review_kinds import ReviewKind, ReviewRequest, Signature
from temporal_once._rules.states import State

T = TypeVar("T")

# `Record.review` has this value once a person has acknowledged a review whose cause remains.
ACKNOWLEDGED = "acknowledged"
# `Record.uncollected` is WAITING while the caller may still learn of the effect, and REPORTED once
# a review says that the caller closed without doing so.
WAITING, REPORTED = "waiting", "reported"
# Times that are less than this many seconds apart count as equal, because a database server may be
# set to round the times that it sends.
SAME_MOMENT = 0.0001


class Policy(Struct, frozen=True, kw_only=True):
    """The options of an operation's declaration that the rules need. Durations are in seconds."""

    lease: float
    review_after: float
    has_query: bool = False
    absent_after: float | None = None
    dedupes_for: float | None = None
    resend_blind: bool = False
    retention: float | None = None
    undoes: str | None = None  # For an undo, this is the name of the operation that it reverses.
    transactional: bool = False
    # This holds the `key_type` of each key field as it was first declared, or None for a field
    # whose annotation does not tell.
    key_types: tuple[str | None, ...] = ()
    # For each key field, this holds the `key_parts` of its models as they were first declared.
    key_parts: tuple[tuple[tuple[str, str | None], ...], ...] = ()
    # For each key field, this holds the position of its argument and its path within that argument.
    # With these, a worker that lacks the activity's code can still work out a call's key. The
    # position -1 stands for the workflow's id.
    key_paths: tuple[tuple[int, tuple[str, ...]], ...] = ()
    may_send_late: bool = False
    assumes_applied: bool = False  # A doubt that nothing can settle counts as applied.
    is_batch: bool = False
    reference_form: str = ""  # New references take this form. With none, they are the ids.
    earlier_forms: tuple[str, ...] = ()  # These are the other forms that were ever declared.

    @property
    def is_cheap(self) -> bool:
        """Whether the user accepts that the effect may be repeated or lost, with no review."""
        return self.resend_blind or self.assumes_applied

    @property
    def forms(self) -> tuple[str, ...]:
        return self.reference_form, *self.earlier_forms

    def following(self, earlier: "Policy") -> "Policy":
        """Return this policy with the key types and forms that `earlier` has stored ids in."""
        return replace(
            self,
            key_types=_first_known(earlier.key_types, self.key_types),
            key_parts=_first_known(earlier.key_parts, self.key_parts),
            earlier_forms=tuple(form for form in earlier.forms if form != self.reference_form),
        )


def _first_known(earlier: tuple[T, ...], now: tuple[T, ...]) -> tuple[T, ...]:
    """Return what was first declared of each key field, or else what is declared now."""
    if len(earlier) != len(now):
        return earlier or now
    return tuple(first or latest for first, latest in zip(earlier, now, strict=True))


class Definition(Struct, frozen=True):
    """What the store keeps of a declaration, for processes that do not have the activity's code."""

    name: str
    key_fields: tuple[str, ...]
    policy: Policy
    guarded_for: float = 0.0  # This is the time in seconds since any worker first guarded the name.
    result_type: ResultType | None = None


class Record(Struct, frozen=True, gc=False):
    """A snapshot of one operation.

    A record at revision 0 is unsaved. It stands for "no record", which is the same as `open`.
    """

    id: str
    name: str
    key: str  # This is a JSON object with each key field's name and value.
    namespace: str
    task_queue: str
    workflow_id: str | None
    # This is a JSON array: the serialisation context of all the record's payloads (`Origin`), and
    # then what is known of its calls (`Callers`).
    context: str
    request: bytes | None = None
    request_size: int = 0
    state: State = State.OPEN
    revision: int = 0
    generation: int = 1  # Each reopening raises this, and gives the provider a new reference.
    sends: int = 0
    # This is the lease's token. It stays after its holder has reported back, and is cleared if the
    # lease expires with no report.
    owner: int | None = None
    # This is true while a send's outcome is unknown, not counting a send that is still running.
    doubt: bool = False
    # This is true if the status query's "not found" must not be believed, usually because there was
    # a sign of an effect, such as `Pending` or a notification.
    witnessed: bool = False
    # If this is false, a doubt must be settled before another send, even inside the dedupe window.
    may_resend: bool = True
    # This is the kind of the latest open review that waits for an outcome, or `ACKNOWLEDGED`.
    review: str | None = None
    undo: str | None = None  # This is the id of the undo that has closed the record to senders.
    result: bytes | None = None  # This holds the serialised result, or the serialised refusal.
    result_size: int = 0
    checkpoints: bytes | None = None
    # This is set while the effect stands and its caller was not told.
    uncollected: str | None = None
    # This is set while the sweeper keeps asking the provider whether a request has landed late.
    rechecking_since: float | None = None
    # This is when the provider or a person last confirmed that lost commits had not left the record
    # out of date.
    verified_at: float | None = None
    created_at: float = 0.0
    # In a change's record this holds `read_at`, because the real time is known only to the store.
    updated_at: float = 0.0
    claimed_at: float | None = None  # This is the time of the current generation's first claim.
    # This is when the last sender stopped, or when its lease expires.
    stops_at: float | None = None
    read_at: float = 0.0  # This is when the snapshot was taken.


class Serialized(Struct, frozen=True, gc=False):
    """Payloads that have been through the user's codec.

    Small payloads are in `inline`. Large ones are in `blob`, and `inline` then refers to that.
    """

    inline: bytes
    size: int
    blob: bytes | None = None


class Change(Struct, frozen=True, gc=False):
    """A record's next revision, and all that must commit with it."""

    record: Record
    # This names the change in the journal. With None, as for a renewed lease, no entry is written.
    event: str | None
    detail: dict[str, Any] | None = None
    # This sets `stops_at` to so many seconds from now. None leaves it as it is.
    stops_in: float | None = None
    # The sweeper looks at the record after this many seconds. It is None for a settled or open one.
    check_in: float | None = None
    purge_in: float | None = None
    payloads: tuple[Serialized, ...] = ()  # These are the payloads that the record newly refers to.
    evidence: Serialized | None = None  # This is kept with the journal entry, not in the record.
    opens: tuple[ReviewRequest, ...] = ()
    # `follows` compares these two with the stored record. `updated_before` is 0, for "unknown", if
    # this change was made from another change's record and not from a snapshot.
    owner_before: int | None = None
    updated_before: float = 0.0
    closes: tuple[ReviewKind, ...] = ()
    wakes: bool = False  # If true, the workflows that wait on the operation are signalled.
    # After this many seconds the sweeper rechecks for a late request or an uncollected effect.
    recheck_in: float | None = None
    signature: Signature | None = None
    # If true, the store also writes the request to a record that had none. Other updates leave the
    # request alone.
    adds_request: bool = False
    # The store notes this reference, which is in a declared form, so that look-ups can find it.
    reference: str | None = None

    def follows(
        self, revision: int, owner: int | None, created_at: float, updated_at: float
    ) -> bool:
        """Whether the stored record is the one that this change was made from.

        The revision alone would not show that. After lost commits, other changes can bring a record
        to the same revision again.
        """
        times = (self.record.created_at, created_at), (self.updated_before, updated_at)
        return (revision, owner) == (self.record.revision - 1, self.owner_before) and all(
            not known or abs(known - stored) < SAME_MOMENT for known, stored in times
        )
