"""The store's words as sentences, the same on the command line and in the console."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Any, NamedTuple

from temporal_once._rules.decisions import means_undone
from temporal_once._rules.states import State
from temporal_once._store.audit import AGREED
from temporal_once._store.views import Content, Entry, Finding, LogEntry
from temporal_once.operator.views import OperationDetail, ReviewDetail

STATES = {
    State.OPEN: "Not applied so far. It may still be sent.",
    State.RUNNING: "Being sent. The outcome is not known yet.",
    State.IN_DOUBT: "It may or may not have been applied.",
    State.SUCCEEDED: "Applied.",
    State.DECLINED: "Not applied: the provider refused it.",
    State.VOIDED: "Not applied, and closed to senders.",
    State.UNDOING: "Applied. Its undo has not finished.",
    State.UNDONE: "Applied, and then undone.",
}
RECHECKED = "A worker will ask the provider: at once if a workflow waits, else at the next sweep."
REQUERIED = "A worker will run the source's status query, if it has one."
NOTHING_TO_ASK = "There is nothing to ask: the operation is settled, or has no status query."
NO_RECORD = (
    "No operation matches. Values must match whole, and in case. A record is also missing once it "
    "has been purged or erased, or after a restore."
)

_EVENTS = {
    "claimed": "An attempt began",
    "resent": "Sent again while in doubt",
    "checkpoint": "The attempt stored a checkpoint",
    "succeeded": "The attempt succeeded",
    "declined": "The provider refused the attempt",
    "not_sent": "The attempt never reached the provider",
    "unknown": "The attempt ended with its outcome unknown",
    "lease_expired": "The attempt went silent, and its lease ran out",
    "adopted": "A retry had no record of its earlier attempts",
    "asked": "The status query settled nothing",
    "found_applied": "The status query found the effect",
    "found_declined": "The status query found a refusal",
    "found_pending": "The status query found it pending",
    "found_absent": "The status query proved that nothing was applied",
    "late_succeeded": "A superseded attempt reported success",
    "late_declined": "A superseded attempt reported a refusal",
    "late_not_sent": "A superseded attempt reported that it sent nothing",
    "late_unknown": "A superseded attempt ended with its outcome unknown",
    "notified": "A notification named it",
    "review_opened": "A review opened",
    "handed_off": "The attempt left its completion to another process",
    "handoff_ended": "The attempt was never completed",
    "completed": "The attempt was completed by another process",
    "fenced": "A call ended, and may send it no more",
    "voided": "Closed to senders",
    "closed_by_undo": "An undo closed it to senders",
    "undone": "The undo succeeded",
    "resolved_applied": "A person decided that it was applied",
    "resolved_not_applied": "A person decided that it was not applied",
    "resolved_undone": "A person decided that it was undone",
    "acknowledged": "A person acknowledged the review",
    "reopened": "A person reopened it",
    "imported": "A person imported it with its result",
    "erased": "A person erased its data",
    "suspected": "The store may have lost an earlier attempt",
    "verified": "The provider showed no later undo or attempt that the store had lost",
    "rechecked": "The provider has been asked again for long enough",
    "found_late": "Asked again, the provider showed an effect that the store does not have",
    "collected": "A caller got its result",
    "in_books": "An audit found it in the provider's books",
    "seen_to": "A later run saw to it",
}
REASONS = {
    "repeat": "The same id and content came before.",
    "id_conflict": "Its id came before, with other content.",
    "version_conflict": "Its version came before, with other content.",
    "hint": "The source has no versions, so this only calls for a status query.",
    "no_version": "It has no version, so its place in the order is unknown.",
    "known_version": "Its version and content came before, under another id.",
    "older_version": "A later version was already stored.",
    "gap": "A delta before this one is missing.",
    "newer_version": "It was the newest version so far.",
    "unusable": "It could not be read, and is kept for a person.",
}
_FINDINGS = {
    "changed": "gave another state, which was stored.",
    "confirmed": "confirmed the stored state.",
    "older": "gave an older version, which changed nothing.",
    "not_found": "did not find the subject.",
}
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Step(NamedTuple):
    """A line of a timeline. It stands for `times` entries in a row that said the same."""

    at: datetime
    until: datetime
    times: int
    text: str
    state: State | None
    detail: dict[str, Any]
    evidence: Content | None


def contrary_evidence(detail: OperationDetail) -> list[str]:
    """Evidence against the state, which late evidence never overwrites."""
    return [
        f"{review.kind.handling.warning} See review {review.id}."
        for review in detail.reviews
        if review.kind.handling.warning
        and review.resolution not in ("resolved_applied", AGREED)
        and not (review.closed_at and review.kind.handling.awaits_outcome)
    ]


def verdict(detail: OperationDetail) -> str:
    """The answer to "did it happen?"."""
    return " ".join(contrary_evidence(detail)) or STATES[detail.operation.state]


def asks_about_undo(detail: ReviewDetail) -> bool:
    return bool(
        detail.operation and means_undone(detail.operation.operation.state, detail.review.kind)
    )


def steps(timeline: Iterable[Entry]) -> list[Step]:
    found = []
    for (event, state, detail, evidence), run in groupby(
        timeline, lambda entry: (entry.event, entry.state, entry.detail or {}, entry.evidence)
    ):
        times = [entry.at for entry in run]
        known = {name: value for name, value in detail.items() if value is not None}
        text = _EVENTS.get(event, event)
        found.append(Step(times[0], times[-1], len(times), text, state, known, evidence))
    return found


def book_entry(entry: Mapping[str, str | None]) -> str:
    return " ".join(filter(None, entry.values()))


def book_entries(detail: ReviewDetail) -> list[str]:
    """The rows that an audit gave as a review's evidence."""
    found = (entry for step in detail.history for entry in (step.detail or {}).get("entries", ()))
    return list(dict.fromkeys(map(book_entry, found)))


def why(line: LogEntry | Finding) -> str:
    if isinstance(line, LogEntry):
        return REASONS.get(line.reason, line.reason)
    text = f"{line.decided_by or 'The status query'} {_FINDINGS.get(line.outcome, line.outcome)}"
    return f"{text} Reason: {line.reason}" if line.reason else text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """In its two largest units, as `parse_duration` reads it."""
    left, parts = max(0, round(seconds)), list[str]()
    for unit, size in _UNITS.items():
        whole, left = divmod(left, size)
        if whole or parts:
            parts.append(f"{whole}{unit}" if whole else "")
    return " ".join(parts[:2]).strip() or f"{max(0, round(seconds, 1)):g}s"


def age(moment: datetime) -> str:
    return duration((datetime.now(UTC) - moment).total_seconds())


def parse_duration(typed: str) -> timedelta:
    part = r"(\d{1,6}(?:\.\d+)?) ?([dhms]) ?"
    text = typed.strip().lower()
    if not re.fullmatch(f"(?:{part}){{1,4}}", text):
        raise ValueError(f"{typed!r} is not a duration such as 90s, 15m, 1h30m or 7d.")
    return timedelta(seconds=sum(float(n) * _UNITS[unit] for n, unit in re.findall(part, text)))
