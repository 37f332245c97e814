"""What a reply says about the effect, and about when to come back."""

from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import httpx

from temporal_once.errors import Declined, OutcomeUnknown

Refusals = Collection[int] | Callable[[httpx.Response], str | bool | None]

_LONGEST_DELAY = timedelta(days=1)
_KEPT_CHARACTERS = 2_000
_TRY_AGAIN = (408, 425, 429)


class NoReply(OutcomeUnknown):
    """No whole reply came, and the provider may have acted."""


class UnexpectedReply(OutcomeUnknown):
    """A reply that is neither a success nor a refusal."""

    def __init__(self, message: str, response: httpx.Response) -> None:
        super().__init__(message, next_retry_delay=retry_after(response.headers))
        self.response = response


def refusal_in(response: httpx.Response, refusals: Refusals) -> Declined | None:
    """A redirect, a server's error and "try again" are never refusals, whatever was declared."""
    status = response.status_code
    if not (response.is_success or response.is_client_error) or status in _TRY_AGAIN:
        return None
    reason = refusals(response) if callable(refusals) else status in refusals
    if not reason:
        return None
    if isinstance(reason, str):
        return Declined(reason)
    # The body goes in the details, which the payload codec covers and the message is not.
    return Declined(f"The provider refused with status {status}.", response.text[:_KEPT_CHARACTERS])


def retry_after(headers: Mapping[str, str]) -> timedelta | None:
    """The delay that `Retry-After` asks for, in seconds or as a date. At most a day."""
    named = {name.lower(): value for name, value in headers.items()}
    text = named.get("retry-after", "")
    try:
        seconds = float(text)
    except ValueError:
        # Against the reply's own date, so that the provider's clock need not agree with ours.
        until, now = _date(text), _date(named.get("date", "")) or datetime.now(UTC)
        seconds = (until - now).total_seconds() if until else 0
    return timedelta(seconds=min(seconds, _LONGEST_DELAY.total_seconds())) if seconds > 0 else None


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
