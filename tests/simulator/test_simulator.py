from itertools import islice

import pytest

from tests.simulator import checks
from tests.simulator.__main__ import Tally, explain, main
from tests.simulator.mutations import MUTATIONS
from tests.simulator.plan import PROVIDERS, REQUEST_FAULTS, SYSTEM_FAULTS
from tests.simulator.world import simulate


def tally_without_violations(schedules, **options):
    tally = Tally()
    for history in simulate(range(schedules), **options):
        violations = checks.violations(history)
        assert not violations, explain(history, violations)
        tally.add(history)
    return tally


def test_the_guarantee_holds_within_the_limit():
    tally = tally_without_violations(1000)

    assert set(tally.providers) == {provider.name for provider in PROVIDERS}
    assert set(tally.faults) == {*REQUEST_FAULTS, *SYSTEM_FAULTS, "restore"}
    assert set(tally.events) >= {
        *("resent", "checkpoint", "lease_expired", "late_succeeded", "voided", "undone"),
        *("found_applied", "found_absent", "found_pending", "found_declined"),
        *("resolved_applied", "resolved_not_applied", "reopened"),
        *("suspected", "verified", "collected"),
    }


def test_harm_past_the_limit_opens_a_review():
    tally = tally_without_violations(400, past_limit=True)

    assert tally.outcomes["schedules with a second or denied effect"] > 30


def test_a_seed_repeats_its_schedule():
    first, second = ([history.told() for history in simulate(range(50))] for _ in range(2))

    assert first == second
    assert len(set(first)) == 50


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_broken_rule_is_caught(name):
    mutation = MUTATIONS[name]

    def is_caught(history):
        return any(found.broken in mutation.caught_as for found in checks.violations(history))

    with mutation.applied():
        schedules = simulate(islice(mutation.seeds(), 10_000), past_limit=mutation.past_limit)
        caught = next(filter(is_caught, schedules), None)

    assert caught, "no schedule noticed"
    [with_the_real_rule] = simulate([caught.seed], past_limit=mutation.past_limit)
    assert checks.violations(with_the_real_rule) == []


def test_a_failure_prints_a_command_that_repeats_it(capsys):
    with MUTATIONS["error_counts_as_not_sent"].applied():
        assert main(["--schedules", "30"]) == 1
        finding, *lines = capsys.readouterr().out.splitlines()
        command = next(line for line in lines if "python -m tests.simulator" in line)

        assert main(command.split()[3:]) == 1
    assert finding in capsys.readouterr().out
    assert main(command.split()[3:]) == 0
