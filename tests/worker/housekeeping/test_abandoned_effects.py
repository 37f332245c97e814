"""A run that is terminated or times out opens one review, unless a later run takes over."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy

from temporal_once import ConfigurationError, OncePlugin
from temporal_once._worker.housekeeping.closed_run_scan import _windows
from tests.support.waiting import eventually
from tests.worker.housekeeping.bookings import Desk, Poller

SIGNED = {"by": "on call", "reason": "kept"}
REPLACING = {"id_conflict_policy": WorkflowIDConflictPolicy.TERMINATE_EXISTING}
SOON = timedelta(seconds=4)


@pytest.fixture
async def desk(client, task_queue, sqlite_url, stack):
    await (desk := Desk(client, task_queue, sqlite_url, stack)).open(normal_endings=[Poller])
    return desk


async def cut_short(desk, name, *scripts, **options):
    await (await desk.at_its_wait(name, *scripts, **options)).terminate()


async def test_which_effects_of_a_terminated_run_count(client, task_queue, database_url, stack):
    await (desk := Desk(client, task_queue, database_url, stack)).open(normal_endings=[Poller])
    await asyncio.gather(
        cut_short(desk, "has an undo", "book undoable, sleep 2, wait"),
        cut_short(desk, "sent lately", "credit recent, wait"),
        cut_short(desk, "two effects", "book first, credit second, wait"),
        cut_short(desk, "child", "child book childs, wait"),
        cut_short(desk, "sent long ago", "greet old, sleep 2, wait"),
        cut_short(desk, "cheap", "ping cheap, wait"),
        cut_short(desk, "undone", "book undone, unbook undone, wait"),
        cut_short(desk, "declared", "book normal, wait", kind=Poller),
    )

    await desk.has_judged_everything("undoable", "recent", "second", "childs")
    summaries = {review.key["item"]: review.summary for review in await desk.operator.reviews()}
    assert summaries["second"].endswith("was terminated while these effects stood: book, credit.")
    assert summaries["childs"].startswith("A parent of its workflow")


async def test_a_normal_ending_needs_no_review_of_an_effect_that_another_try_heard(desk):
    twice = {"run_timeout": SOON, "retry_policy": RetryPolicy(maximum_attempts=2), "kind": Poller}
    runs = [
        await desk.start("heard", "book heard, wait", "stall book heard", **twice),
        await desk.start("heard later", "stall book later", "book later, wait", **twice),
    ]
    await asyncio.gather(*(run.result() for run in runs), return_exceptions=True)

    await desk.has_judged_everything()


async def test_a_run_answers_for_those_it_continues_and_not_for_earlier_business(desk):
    await (await desk.start("reused", "book earlier", "wait")).result()
    await cut_short(desk, "reused", "book earlier", "wait")
    await (await desk.start("replays", "book replayed", "book replayed, wait")).result()
    await cut_short(desk, "replays", "book replayed", "book replayed, wait")
    await desk.start("continued", "book carried, continue", "credit on, wait")
    await eventually(lambda: desk.app.ledger["on"])
    continued = desk.client.get_workflow_handle(f"{desk.task_queue} continued")
    await desk.has_come_to_rest(continued)
    await continued.terminate()

    await desk.has_judged_everything("replayed", "on")
    [review] = [each for each in await desk.operator.reviews() if each.key == {"item": "on"}]
    assert review.summary.endswith("book, credit.")


async def test_a_run_answers_for_what_a_run_that_it_continues_has_replayed(desk):
    scripts = "book inherited, fail", "book inherited, continue", "ping on, wait"
    with pytest.raises(WorkflowFailureError):
        await (await desk.start("again", *scripts)).result()
    await desk.start("again", *scripts)
    await eventually(lambda: desk.app.ledger["on"])
    await desk.client.get_workflow_handle(f"{desk.task_queue} again").terminate()

    await desk.comes_to_review("inherited")


async def test_an_effect_stands_while_its_undo_has_not_been_sent(desk):
    desk.app.unreachable.add("undo of closed")
    await cut_short(desk, "half-way", "book closed, try unbook closed, wait")
    await desk.comes_to_review("closed")

    desk.app.unreachable.clear()
    await (await desk.start("undo", "unbook closed")).result()
    await desk.comes_to_review()
    assert desk.app.ledger["closed"] == 0


async def test_a_run_answers_for_what_it_replayed_from_another_workflow(desk):
    for name, step in ("itself", "book direct"), ("through a child", "child book indirect"):
        with pytest.raises(WorkflowFailureError):
            await (await desk.start(f"first of {name}", f"book {step.split()[-1]}, fail")).result()
        await cut_short(desk, name, f"{step}, wait")
    await (await desk.start("sender", "credit final")).result()
    await cut_short(desk, "replays what has no undo", "credit final, wait")

    await desk.has_judged_everything("direct", "indirect")
    [review] = [each for each in await desk.operator.reviews() if each.key == {"item": "direct"}]
    [run] = (await desk.operator.show_review(review.id)).abandoned
    assert run.workflow_id == f"{desk.task_queue} itself"
    await (await desk.start("undo", "unbook direct")).result()
    await desk.comes_to_review("indirect")


async def test_a_later_run_takes_over_only_what_it_calls(desk):
    scripts = {
        "other business": ("book hidden, wait", "wait"),
        "same business": ("book taken, wait", "book taken, wait"),
        "through a child": ("book delegated, wait", "child book delegated, wait"),
        "half": ("book half-left, book half-taken, wait", "book half-taken"),
        "fails later": ("book dropped, wait", "book dropped, wait, fail"),
    }
    later = {}
    for name, both in scripts.items():
        await desk.at_its_wait(name, *both)
        later[name] = await desk.at_its_wait(name, *both, **REPLACING)
    await desk.has_judged_everything("hidden", "half-left")

    for handle in later["same business"], later["fails later"], later["other business"]:
        await handle.signal("release")
    await desk.comes_to_review("hidden", "half-left", "dropped")
    await (await desk.start("other business", "book hidden")).result()
    await desk.comes_to_review("half-left", "dropped")
    assert set(desk.app.ledger.values()) <= {0, 1}


async def test_the_next_run_of_a_cron_hides_nothing(desk):
    cron = await desk.start(
        "cron", "book nightly, wait", "", cron_schedule="@every 2s", run_timeout=SOON
    )
    await desk.comes_to_review("nightly")
    await desk.has_judged_everything("nightly")
    await cron.terminate()


async def test_a_retry_takes_over_unless_it_fails(desk):
    retried = {"run_timeout": SOON, "retry_policy": RetryPolicy(maximum_attempts=2)}
    completes = await desk.start("completes", "book kept, wait", "", **retried)
    fails = await desk.start("fails", "book lost, wait", "fail", **retried)
    twice = await desk.start("times out", "book one, wait", "book two, wait", **retried)
    await completes.result()
    for handle in fails, twice:
        with pytest.raises(WorkflowFailureError):
            await handle.result()

    await desk.comes_to_review("lost", "two")
    await desk.has_judged_everything("lost", "two")


async def test_a_reset_takes_over_until_it_is_cut_short_itself(desk):
    handle = await desk.at_its_wait("reset", "book before, wait", "wait")
    request = ResetWorkflowExecutionRequest(
        namespace=desk.client.namespace,
        workflow_execution=WorkflowExecution(workflow_id=handle.id, run_id=handle.result_run_id),
        workflow_task_finish_event_id=4,
        request_id="reset",
    )
    await desk.client.workflow_service.reset_workflow_execution(request)
    await desk.has_judged_everything()

    await desk.client.get_workflow_handle(handle.id).terminate()
    await desk.comes_to_review("before")


async def test_the_workflow_that_sent_a_key_answers_for_it_though_another_called_first(desk):
    desk.app.unreachable.add("shared")
    with pytest.raises(WorkflowFailureError):
        await (await desk.start("first", "book shared")).result()
    desk.app.unreachable.clear()
    await cut_short(desk, "second", "book shared, wait")

    await desk.comes_to_review("shared")


async def test_a_review_opens_once_and_closes_when_all_its_effects_are_undone(desk):
    await cut_short(desk, "kept", "book kept, wait")
    await cut_short(desk, "undone", "book a, book b, wait")
    await desk.comes_to_review("kept", "b")
    [kept] = [each for each in await desk.operator.reviews() if each.key == {"item": "kept"}]
    await desk.operator.resolve(kept.id, "acknowledged", seen=kept.revision, **SIGNED)
    await (await desk.start("undo b", "unbook b")).result()
    await desk.has_judged_everything("b")

    await (await desk.start("undo a", "unbook a")).result()
    await desk.comes_to_review()


async def test_a_run_that_is_listed_late_still_gets_its_review(desk, monkeypatch):
    real, is_listed = Client.list_workflows, False

    async def lagging(*args, **options):
        async for run in real(*args, **options):
            if is_listed or not run.id.endswith("late"):
                yield run

    monkeypatch.setattr(Client, "list_workflows", lagging)
    await cut_short(desk, "late", "book late, wait")
    await desk.has_judged_everything()
    is_listed = True

    await desk.comes_to_review("late")


@pytest.mark.parametrize("every", [1, 60, 3600])
@pytest.mark.parametrize("lag", [0, 59, 300, 7_000, 200_000, 29 * 86_400])
def test_a_scan_soon_after_any_lag_covers_the_run(every, lag):
    closed_at = 1e9 + 0.3
    step = max(every, lag / 50)  # Scans may be further apart than they are meant to be.
    starts = (closed_at + lag + n * step for n in range(-1, 200))
    windows = (window for since in starts for window in _windows(since, since + step, every))

    assert any(start <= closed_at <= end for start, end in windows)


@pytest.mark.parametrize("wrong", ["Poller", [print], [Desk], [""]])
def test_normal_endings_must_name_workflows(wrong, sqlite_url):
    with pytest.raises(ConfigurationError, match="`normal_endings` takes"):
        OncePlugin(sqlite_url, normal_endings=wrong)
