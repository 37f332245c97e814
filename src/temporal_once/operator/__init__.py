"""What people on call can see and decide. The command line and the console stand on it."""

from temporal_once.errors import DecisionRefused
from temporal_once.operator.api import Operator
from temporal_once.operator.views import Entry, NoSuchItem, OperationDetail, OperationView, Review
from temporal_once.rules.record import ReviewKind, State

__all__ = [
    "DecisionRefused",
    "Entry",
    "NoSuchItem",
    "OperationDetail",
    "OperationView",
    "Operator",
    "Review",
    "ReviewKind",
    "State",
]
