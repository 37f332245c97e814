"""One attempt of an activity, as the guard sees it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct
from temporalio.api.common.v1 import Payload

from temporal_once.guard.current import Original
from temporal_once.guard.operation import Key, Operation
from temporal_once.rules.record import Record, Sealed
from temporal_once.store.sealing import Origin, Sealer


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

    operation: Operation
    args: Sequence[Any]
    key: Key
    blank: Record
    sealed: Sealed
    original: Original | None = None

    def payloads_for(self, record: Record) -> tuple[Sealed, ...]:
        """What must be stored along with a change to `record`."""
        return () if record.revision else (self.sealed,)


class Replay(Struct):
    """A stored result, past the codec but not yet decoded."""

    payload: Payload
    sealer: Sealer
    hint: Any

    def value(self) -> Any:
        return self.sealer.decode(self.payload, self.hint)
