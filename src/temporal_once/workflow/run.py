"""What the library remembers within one workflow run."""

from collections import Counter
from collections.abc import Mapping

from temporalio import workflow

from temporal_once import _sdk
from temporal_once._guard.declaration import Declaration, declaration_named
from temporal_once._rules.marks import Mark
from temporal_once._rules.messages import WAKE_SIGNAL


class Run:
    def __init__(self) -> None:
        self.served: Mapping[str | None, Declaration | None] = {}
        """The activities of this run's own worker. A dynamic one is under None."""
        self.without_result: dict[object, tuple[str, str]] = {}
        """The activity, and operation if it is known, of each call that has given no result."""
        self._counts: Counter[str] = Counter()
        self._wake_ups: Counter[str] = Counter()

    @classmethod
    def current(cls) -> "Run":
        attributes = _sdk.run_attributes()
        run: Run = attributes.get(__name__) or attributes.setdefault(__name__, cls())
        return run

    def next_name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"once-{kind}-{self._counts[kind]}"

    def decide(self, kind: str, wanted: bool) -> bool:
        """Record a choice in the history, which has the last word on replay.

        What this process knows may differ from what the first one knew, and an older history
        holds no such choice. Each has a patch id of its own, because the SDK remembers a "no".
        """
        return recorded(self.next_name(kind), wanted)

    def serves_unguarded(self, activity: str, task_queue: str | None) -> bool:
        """Whether this worker itself runs the activity without a guard, as it would a mock."""
        name = activity if activity in self.served else None
        is_here = task_queue in (None, workflow.info().task_queue) and name in self.served
        return is_here and self.served[name] is None

    def declaration(self, activity: str, task_queue: str | None) -> Declaration | None:
        if self.serves_unguarded(activity, task_queue):
            return None
        return self.served.get(activity) or declaration_named(activity)

    def excuse(self, nothing_to_undo: Mark) -> bool:
        """Use up a call of the original that gave no result, if there is one."""
        for operation in (nothing_to_undo.operation, ""):
            for call, called in self.without_result.items():
                if called == (nothing_to_undo.undoes, operation):
                    del self.without_result[call]
                    return True
        return False

    def wake_ups(self) -> Counter[str]:
        """How often each operation has woken this run."""
        if workflow.get_signal_handler(WAKE_SIGNAL) is None:
            workflow.set_signal_handler(WAKE_SIGNAL, self._wake)
        return self._wake_ups

    def _wake(self, operation: str) -> None:
        self._wake_ups[operation] += 1


def recorded(choice: str, wanted: bool) -> bool:
    return (wanted or workflow.unsafe.is_replaying()) and workflow.patched(choice)
