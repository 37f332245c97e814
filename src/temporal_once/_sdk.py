"""Every private name of Temporal's SDK that the library uses. A test names any that has moved."""

from collections.abc import Callable
from typing import Any, NamedTuple

from temporalio import activity
from temporalio.exceptions import CancelledError

_DEFINITION = "__temporal_activity_definition"


def activity_name(function: object) -> str | None:
    """The name that `activity.defn` gave."""
    return getattr(getattr(function, _DEFINITION, None), "name", None)


def result_type(function: object) -> Any:
    """The return annotation that `activity.defn` resolved."""
    return getattr(function, _DEFINITION).ret_type


def has_own_conversion(kind: type) -> bool:
    """Whether a decorator of the SDK has told the payload converter to treat this class apart."""
    return any("__temporal" in name for name in dir(kind))


class Cancellation(NamedTuple):
    is_requested: Callable[[], bool]
    interrupt_thread: Callable[[], None]


def cancellation() -> Cancellation:
    """Of the current activity. Only the SDK can cancel a thread and respect its shields."""
    context = activity._Context.current()

    def interrupt_thread() -> None:
        context.cancelled_event.set()
        if raiser := getattr(context.shield_thread_cancel_exception, "__self__", None):
            raiser.raise_in_thread(CancelledError)

    return Cancellation(context.cancelled_event.is_set, interrupt_thread)
