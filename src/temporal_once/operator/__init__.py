"""What people on call can see and decide. The command line and the console stand on it."""

from temporal_once._rules.reviews import ReviewKind
from temporal_once._rules.states import State
from temporal_once.errors import DecisionRefused
from temporal_once.operator.api import Operator
from temporal_once.operator.search import Filter
from temporal_once.operator.views import (
    Check,
    Content,
    Delivery,
    Entry,
    FindingView,
    Interval,
    NoSuchItem,
    OperationDetail,
    OperationView,
    Overview,
    Page,
    Review,
    ReviewDetail,
    SubjectDetail,
    SubjectView,
)

__all__ = [
    "Check",
    "Content",
    "DecisionRefused",
    "Delivery",
    "Entry",
    "Filter",
    "FindingView",
    "Interval",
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
    "SubjectDetail",
    "SubjectView",
]
