"""The fault kit's table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    """One operation, sent under one fault until it had an outcome."""

    fault: str
    runs: int  # of the activity's body
    effects: int
    outcome: str
    problem: str | None


@dataclass(frozen=True)
class FaultReport:
    activity: str
    trials: tuple[Trial, ...]

    @property
    def failures(self) -> tuple[Trial, ...]:
        return tuple(trial for trial in self.trials if trial.problem)

    def __str__(self) -> str:
        width = max(len(trial.fault) for trial in self.trials)
        lines = [
            f"{self.activity}: {len(self.failures)} of {len(self.trials)} trials failed",
            f"      {'Fault':<{width}}  Runs  Effects  Outcome",
        ]
        for trial in self.trials:
            lines.append(
                f"{'FAIL' if trial.problem else 'ok':<6}{trial.fault:<{width}}"
                f"{trial.runs:>6}{trial.effects:>9}  {trial.outcome}"
            )
        problems = dict.fromkeys(trial.problem for trial in self.failures)
        return "\n".join([*lines, *(f"\n{problem}" for problem in problems)])
