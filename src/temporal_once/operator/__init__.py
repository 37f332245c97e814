"""What people on call can see and decide. The command line and the console stand on it."""

from temporal_once._rules.reviews import ReviewKind
from temporal_once._rules.states import State
from temporal_once._store.erasing import Erasure
from temporal_once._store.search import Filter
from temporal_once._store.views import (
    Content,
    Entry,
    Finding,
    Interval,
    LogEntry,
    NoSuchItem,
    OperationView,
    Overview,
    Page,
    Review,
    Subject,
)
from temporal_once.errors import DecisionRefused
from temporal_once.operator.api import Operator
from temporal_once.operator.moving import cancel_copy, copy_store, fork_store
from temporal_once.operator.views import Check, OperationDetail, ReviewDetail, SubjectDetail

__all__ = [
    "Check",
    "Content",
    "DecisionRefused",
    "Entry",
    "Erasure",
    "Filter",
    "Finding",
    "Interval",
    "LogEntry",
    "NoSuchItem",
    "OperationDetail",
    "OperationView",
    "Operator",
    "Overview",
    "Page",
    "Review",
    "ReviewDetail",
    "ReviewKind",
    "State",
    "Subject",
    "SubjectDetail",
    "cancel_copy",
    "copy_store",
    "fork_store",
]
