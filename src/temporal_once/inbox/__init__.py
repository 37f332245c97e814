"""Notifications from providers: logged, put in order, verified, and passed on to workflows."""

from temporal_once._rules.messages import SubjectState
from temporal_once._rules.notifications import Decision, Reason
from temporal_once._store.inbox_views import Finding, LogEntry, ReviewStep, Subject, SubjectReview
from temporal_once.inbox.api import Inbox
from temporal_once.inbox.events import Event, InvalidEvent, Receipt, Snapshot
from temporal_once.inbox.sources import Source
from temporal_once.inbox.webhooks import BadSignature, WebhookReceiver

__all__ = [
    "BadSignature",
    "Decision",
    "Event",
    "Finding",
    "Inbox",
    "InvalidEvent",
    "LogEntry",
    "Reason",
    "Receipt",
    "ReviewStep",
    "Snapshot",
    "Source",
    "Subject",
    "SubjectReview",
    "SubjectState",
    "WebhookReceiver",
]
