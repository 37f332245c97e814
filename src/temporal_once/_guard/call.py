"""One attempt of an activity, as the guard sees it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct
from temporalio.api.common.v1 import Payload

from temporal_once._guard.activity import GuardedActivity, Key
from temporal_once._guard.current import Original
from temporal_once._rules.record import Record, Serialized
from temporal_once._store.serialization import Origin, Serializer


def _never() -> bool:
    return False


class Call(Struct):
    origin: Origin
    args: Sequence[Any]
    invoke: Callable[[Sequence[Any]], Awaitable[Any]]  # runs the activity, in a thread if sync
    deadline: float  # on the event loop's clock
    attempt: int = 1
    run_id: str | None = None
    age: float = 0.0  # seconds since the activity was first scheduled
    non_retryable_types: Sequence[str] = ()
    is_cancelled: Callable[[], bool] = _never
    interrupt_thread: Callable[[], object] = _never


class Request(Struct):
    """What a caller asks for. `blank` is the record that it would create."""

    guarded: GuardedActivity
    args: Sequence[Any]
    key: Key
    blank: Record
    serialized: Serialized
    original: Original | None = None

    def payloads_for(self, record: Record) -> tuple[Serialized, ...]:
        """What must be stored along with a change to `record`."""
        return () if record.revision else (self.serialized,)


class Replay(Struct):
    """A stored result, past the codec but not yet decoded."""

    payload: Payload
    serializer: Serializer
    hint: Any

    def value(self) -> Any:
        return self.serializer.decode(self.payload, self.hint)
