"""The states of an operation."""

from enum import StrEnum


class State(StrEnum):
    OPEN = "open"
    RUNNING = "running"
    IN_DOUBT = "in_doubt"
    SUCCEEDED = "succeeded"
    DECLINED = "declined"
    VOIDED = "voided"
    UNDOING = "undoing"
    UNDONE = "undone"


UNANSWERED = frozenset({State.RUNNING, State.IN_DOUBT})
APPLIED = frozenset({State.SUCCEEDED, State.UNDOING, State.UNDONE})
REFUSED = frozenset({State.DECLINED, State.VOIDED})
SETTLED = frozenset({State.SUCCEEDED, State.UNDONE, *REFUSED})
