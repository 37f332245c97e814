"""Tracks the HTTP requests of one attempt, through any client, task or thread.

`NotSent` and `Declined` tell the guard that the whole attempt had no effect, so one failed request
is not enough to raise them. An attempt has one `SentRequests`. That holds a `ClientCall` for each
call of `get`, `post` and so on, and each of those holds a `WireRequest` for each request that httpx
made for it.
"""

import math
import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import httpcore
import httpx

from temporal_once._guard.body import Body, current
from temporal_once.errors import NotSent

# A request is stopped before its attempt's deadline, by this share of the time left and at most by
# the seconds below. The attempt then still has time to report whether the request was sent.
_SHARE_TO_REPORT = 0.1
_MOST_SECONDS_TO_REPORT = 1.0


@dataclass(eq=False)
class WireRequest:
    """One HTTP request that httpx made, and how far it got."""

    sent_requests: "SentRequests | None"
    is_for_credentials: bool  # An `auth` flow made this request to get a token.
    is_written: bool = False  # At least one byte of the request may have left this process.
    response: httpx.Response | None = None

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        """Keep `is_written` up to date, as the callback of httpcore's `trace` extension.

        httpcore reports "send_request_headers.started" just before it writes the request's first
        byte, so an error that is raised at that event stops the request.
        """
        if event.endswith("send_request_headers.started"):
            # A CONNECT request only asks a proxy for a tunnel, and takes nothing to the provider.
            if info["request"].method != b"CONNECT":
                if self.sent_requests:
                    # Check again, because the attempt may have ended while httpx was connecting.
                    self.sent_requests.require_may_send()
                self.is_written = True
        elif event.endswith("send_request_headers.failed"):
            # httpcore refuses a malformed request with this error before it writes anything.
            self.is_written &= not isinstance(info["exception"], httpcore.LocalProtocolError)

    @property
    def is_unauthorised(self) -> bool:
        return self.response is not None and self.response.status_code == 401


@dataclass(eq=False)
class ClientCall:
    """One call of the client, such as `post`, and what is known of its effect.

    It usually makes one request. An `auth` flow can add others, to get a token or to send the call
    again after a 401.
    """

    sent_requests: "SentRequests | None"
    is_write: bool
    request: httpx.Request | None = None
    wire_requests: list[WireRequest] = field(default_factory=list)
    is_harmless: bool = False  # The call never left this process, or is known to have no effect.
    is_answered: bool = False  # The reply was a success, an accepted status or a refusal.
    is_refused: bool = False  # The user declared that such a reply means that nothing was done.

    @property
    def carrying_requests(self) -> list[WireRequest]:
        """The requests that may have carried the call to the provider. Token requests do not."""
        left = (each for each in self.wire_requests if each.is_written or each.response is not None)
        return [each for each in left if not each.is_for_credentials]

    @property
    def may_have_acted(self) -> bool:
        if self.is_harmless:
            return False
        if self.is_refused:
            # The refusal answers only the last request. An `auth` flow may have sent the call
            # before, and such an earlier request is known to have done nothing only if it got a
            # 401.
            return not all(each.is_unauthorised for each in self.carrying_requests[:-1])
        return self.is_write or not self.is_answered


class SentRequests:
    """Every call of an HTTP client during one run of a guarded activity's function."""

    def __init__(self, operation_id: str, body: Body) -> None:
        self.operation_id = operation_id
        self._body = body
        self._calls: list[ClientCall] = []
        self._refusals: list[BaseException] = []
        self._has_said_not_sent = False
        self._lock = threading.Lock()

    def add(self, call: ClientCall) -> None:
        with self._lock:
            self._calls.append(call)

    def require_may_send(self) -> None:
        """Raise `NotSent` if the attempt is cancelled, is out of time, or has raised it before."""
        if self._has_said_not_sent:
            raise NotSent("an earlier request of this attempt raised NotSent, which must stay true")
        self._body.start()

    def conclude_not_sent(self) -> bool:
        """Return whether every call so far is harmless, and if so forbid all further requests.

        The caller then raises `NotSent`. A request from another task or thread of the attempt would
        make that untrue.
        """
        with self._lock:
            self._has_said_not_sent |= all(call.is_harmless for call in self._calls)
            return self._has_said_not_sent

    def conclude_turned_away(self) -> bool:
        """As `conclude_not_sent`, after a reply that says that its own request did nothing."""
        with self._lock:
            self._has_said_not_sent |= not self.may_have_acted
            return self._has_said_not_sent

    @property
    def may_have_acted(self) -> bool:
        return any(call.may_have_acted for call in self._calls)

    def note_refusal(self, refusal: BaseException) -> None:
        """Let the guard check, when the activity ends with this refusal, that it is still true.

        The activity may catch the refusal, make a write that succeeds, and only then raise the
        refusal again. The operation must then be in doubt, and not declined.
        """
        self._refusals.append(refusal)
        self._body.disproves = lambda error: error in self._refusals and self.may_have_acted

    @property
    def seconds_left(self) -> float:
        """The time until the activity's deadline or its lease expiry. Renewals extend the lease."""
        return self._body.time_to_start()


def seconds_left(sent_requests: SentRequests | None) -> float:
    return sent_requests.seconds_left if sent_requests else math.inf


def time_to_report(sent_requests: SentRequests | None) -> float:
    """How many seconds before the attempt's deadline a request that starts now is stopped."""
    return min(max(seconds_left(sent_requests), 0) * _SHARE_TO_REPORT, _MOST_SECONDS_TO_REPORT)


_by_checkpointer: WeakKeyDictionary[object, SentRequests] = WeakKeyDictionary()


def current_sent_requests() -> SentRequests | None:
    """The running attempt's requests. None in a status query, and outside a guarded activity."""
    operation = current.get()
    if not (operation and operation._body and operation._checkpointer):
        return None
    # Each run of the activity's function has its own checkpointer. As a weak key, the checkpointer
    # makes the entry disappear when that run is over.
    return _by_checkpointer.setdefault(
        operation._checkpointer, SentRequests(operation.id, operation._body)
    )
