"""What the library remembers within one workflow run."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping

from temporalio import workflow

from temporal_once import _sdk
from temporal_once._guard.declarations.decorators import Declaration, declaration_named
from temporal_once._guard.declarations.with_steps import StepsDeclaration, steps_named
from temporal_once._protocol import (
    QUERY_ACTIVITY,
    READ_ACTIVITY,
    WAKE_SIGNAL,
    FailureMetadata,
)
from temporal_once.workflow.given_up import Effect, GivenUpCalls, LateResult
from temporal_once.workflow.replay import recorded

Declared = Declaration | StepsDeclaration


class Run:
    def __init__(self) -> None:
        self.served: Mapping[str | None, Declared | None] = {}
        """The declaration of each activity on this run's own worker, or None if it is unguarded.

        A dynamic activity, which takes every other name, is listed under the name None.
        """
        self.harmless: Collection[str] = ()
        """The unguarded activities that the plugin was told have no effect that matters."""
        self.given_up: GivenUpCalls | None = None
        """The calls that the run has gone on without. Most runs never have one."""
        self.reports_at_close: dict[int, Callable[[], None]] = {}
        """For each call that may still be in doubt when the run closes, how to flag its key."""
        self.left_in_doubt: set[str] = set()
        """The activities of which a call has ended with its outcome unknown."""
        self.without_result: dict[object, tuple[str, str]] = {}
        """For each call that has given no result, its activity and its operation's id if known."""
        self.with_result: set[str] = set()
        """The activities of which a call has given a result."""
        self.unfinished_steps: dict[int, Declared | None] = {}
        """The declaration, if known, of each call with steps that has given no result."""
        self.children_without_result: list[str] = []
        self.hides_child_result: dict[str, Callable[[], bool]] = {}
        """For each open child, whether this run has cancelled it and will not see its result."""
        self.late_result: LateResult | None = None
        """The run's last call, if it was cancelled and gave a result all the same."""
        self.guarded_queues: set[str] = set()
        """The task queues that have run a guarded activity for this run, and so have the store."""
        self.in_flight: dict[Hashable, Effect] = {}
        self.ended_at: dict[Effect, float] = {}
        """When each effect that may have been applied last ended, in the workflow's time."""
        self._counts: Counter[str] = Counter()
        self._wake_ups: Counter[str] = Counter()

    @classmethod
    def current(cls) -> "Run":
        attributes = _sdk.run_attributes()
        run: Run = attributes.get(__name__) or attributes.setdefault(__name__, cls())
        return run

    def next_number(self, kind: str) -> int:
        self._counts[kind] += 1
        return self._counts[kind]

    def next_name(self, kind: str) -> str:
        return f"once-{kind}-{self.next_number(kind)}"

    def decide(self, kind: str, wanted: bool) -> bool:
        """Make the run's next choice of this kind, and record it so that a replay repeats it."""
        return recorded(self.next_name(kind), wanted)

    def serves_unguarded(self, activity: str, task_queue: str | None) -> bool:
        """Whether this worker itself runs the activity without a guard, as it would a mock."""
        name = activity if activity in self.served else None
        is_here = task_queue in (None, workflow.info().task_queue) and name in self.served
        return is_here and self.served[name] is None

    def declaration(self, activity: str, task_queue: str | None) -> Declared | None:
        if self.serves_unguarded(activity, task_queue):
            return None
        return self.served.get(activity) or declaration_named(activity) or steps_named(activity)

    def has_store(self) -> bool:
        return any(self.served.values())

    def note_start(self, token: Hashable, effect: Effect) -> None:
        self.in_flight[token] = effect
        self.late_result = None

    def note_end(self, token: Hashable, *, may_have_applied: bool) -> None:
        effect = self.in_flight.pop(token, None)
        if effect and may_have_applied:
            self.ended_at[effect] = workflow.time()

    def effects_since(self, moment: float, *, but: Hashable) -> list[Effect]:
        """List the effects that have been under way at any time since a call was made."""
        found = [effect for token, effect in self.in_flight.items() if token != but]
        found += [effect for effect, at in self.ended_at.items() if at > moment]
        return [effect for effect in dict.fromkeys(found) if self.is_effect(*effect)]

    def given_up_calls(self) -> GivenUpCalls:
        """Return `given_up`, and create it if this is its first use.

        That may be while the SDK evicts the run, so creating it must not call the workflow API.
        """
        if self.given_up is None:
            self.given_up = GivenUpCalls(self)
        return self.given_up

    def note_reset(self, new_seed: int) -> None:
        if self.given_up is not None:
            self.given_up.forget_other_runs()

    def is_effect(self, activity: str, task_queue: str | None) -> bool:
        """Whether the activity could replace a call that was not applied, or reverse one."""
        if declaration := self.declaration(activity, task_queue):
            return not declaration.is_cheap
        return activity not in self.harmless and activity not in (READ_ACTIVITY, QUERY_ACTIVITY)

    def skips_undo(self, nothing_to_undo: FailureMetadata) -> bool:
        """Whether an undo that found nothing to undo returns `None`, and does not raise.

        Apps register a compensation before its step, so the step may never have been applied. Each
        call of the original that gave no result accounts for one such undo. A call with steps or a
        child workflow that gave none accounts for any number, since it may have stopped anywhere in
        a series of effects.
        """
        original = nothing_to_undo.undoes
        for operation in (nothing_to_undo.operation, ""):
            for call, called in self.without_result.items():
                if called == (original, operation):
                    del self.without_result[call]
                    return self.decide("excuse", True)
        if any(_may_have_step(each, original) for each in self.unfinished_steps.values()):
            return self.decide("step-excuse", True)
        if self.children_without_result and original not in self.with_result:
            return self.decide("child-excuse", True)
        return False

    def wake_ups(self) -> Counter[str]:
        """Count the signals by which workers have told this run that an operation has changed."""
        if workflow.get_signal_handler(WAKE_SIGNAL) is None:
            workflow.set_signal_handler(WAKE_SIGNAL, self._wake)
        return self._wake_ups

    def _wake(self, operation: str) -> None:
        self._wake_ups[operation] += 1


def _may_have_step(declared: Declared | None, name: str) -> bool:
    return not isinstance(declared, StepsDeclaration) or declared.has_step(name)
