"""What one attempt has sent, through any client, task or thread, and how long it has left."""

import math
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import httpcore

from temporal_once._guard.body import Body
from temporal_once._guard.current import current
from temporal_once.errors import NotSent

# A request ends early by this share of the time left, so that its attempt can still say why.
_SHARE_TO_REPORT, _LONGEST_TO_REPORT = 0.1, 1.0


@dataclass(eq=False)
class Exchange:
    """One call of the client. An `auth` flow can make it several requests."""

    attempt: "Attempt | None"
    written: int = 0  # requests of which any byte may have left
    is_unsent: bool = False
    is_answered: bool = False

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        """httpcore's `trace` extension, which it calls before it writes a request's first byte."""
        if event.endswith("send_request_headers.started"):
            if info["request"].method != b"CONNECT":  # that one only asks a proxy for a tunnel
                if self.attempt:
                    self.attempt.require_open()  # connecting took time
                self.written += 1
        elif event.endswith("send_request_headers.failed"):
            self.written -= isinstance(info["exception"], httpcore.LocalProtocolError)


class Attempt:
    """One run of a guarded activity's body."""

    def __init__(self, operation_id: str, body: Body) -> None:
        self.operation_id = operation_id
        self._body = body
        self._exchanges: list[Exchange] = []
        self._has_said_not_sent = False
        self._lock = threading.Lock()

    def begin(self) -> Exchange:
        with self._lock:
            self._exchanges.append(Exchange(self))
            return self._exchanges[-1]

    def require_open(self) -> None:
        if self._has_said_not_sent:
            raise NotSent("an earlier request of this attempt raised NotSent, which must stay true")
        self._body.start()

    def conclude_not_sent(self) -> bool:
        """Whether nothing has left or is under way. If so, nothing may leave from now on."""
        with self._lock:
            self._has_said_not_sent |= all(exchange.is_unsent for exchange in self._exchanges)
            return self._has_said_not_sent

    @property
    def has_doubt(self) -> bool:
        return not all(each.is_unsent or each.is_answered for each in self._exchanges)

    @property
    def seconds_left(self) -> float:
        """Until the activity's deadline or the end of its lease. A renewal adds to it."""
        return self._body.start_by - self._body.loop.time()


def seconds_left(attempt: Attempt | None) -> float:
    return attempt.seconds_left if attempt else math.inf


def time_to_report(attempt: Attempt | None) -> float:
    return min(max(seconds_left(attempt), 0) * _SHARE_TO_REPORT, _LONGEST_TO_REPORT)


_attempts: WeakKeyDictionary[object, Attempt] = WeakKeyDictionary()


def current_attempt() -> Attempt | None:
    """None in a status query, and wherever else no guarded send is running."""
    operation = current.get()
    if not (operation and operation._body and operation._checkpointer):
        return None
    # Each send has a checkpointer of its own, which lives as long as the send does.
    return _attempts.setdefault(operation._checkpointer, Attempt(operation.id, operation._body))
