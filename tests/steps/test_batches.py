"""One provider call for many operations."""

import asyncio
import gc
import random
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow

from temporal_once import (
    Applied,
    ConfigurationError,
    Declined,
    InvalidRequest,
    NotFound,
    NotSent,
    OutcomeUnknown,
    RequestMismatch,
    current_operation,
    guarded,
    guarded_batch,
    status_query,
    with_steps,
)
from temporal_once._rules.operations import callers
from temporal_once.testing import OnceEnvironment
from tests.steps.bank import Payout, batch_step
from tests.support.waiting import eventually
from tests.workflow.conftest import options


def words(outcomes):
    return [o.result if isinstance(o, Applied) else type(o).__name__ for o in outcomes]


def payouts(sellers):
    return [Payout(seller, -1 if seller.startswith("closed") else 10) for seller in sellers]


def pay_day(pay, sellers_of):
    @with_steps(pay)
    @activity.defn
    async def pay_all(order: str) -> list[str]:
        return words(await pay(payouts(sellers_of(order))))

    return pay_all


def run_alone(pay, items, timeout=30, environment=None):
    return (environment or OnceEnvironment(timeout=timedelta(seconds=timeout))).run(pay, items)


@pytest.fixture
def url(database_url):
    return database_url


@pytest.mark.timeout(400)
async def test_10_000_items_partly_taken_beside_an_overlapping_batch(scene, bank, request):
    chance = random.Random(3)
    count = 10_000 if "postgres" in request.node.name else 1_000
    sellers = [f"closed-{n}" if n % 97 == 0 else f"seller-{n}" for n in range(count)]
    lists = {"first": sellers, "second": sellers[count // 2 :][::-1]}
    bank.takes = [lambda seller: chance.random() < 0.4]
    pay = batch_step(bank.url)

    @with_steps(pay)
    @activity.defn
    async def pay_all(order: str) -> int:
        items = payouts(lists[order])
        outcomes = await pay(items)
        if again := [
            item for item, o in zip(items, outcomes, strict=True) if isinstance(o, NotSent)
        ]:
            await pay(again)
            outcomes = await pay(items)
        expected = [f"paid {item.seller}" if item.amount > 0 else "Declined" for item in items]
        return sum(got != want for got, want in zip(words(outcomes), expected, strict=True))

    def script(order):
        return workflow.execute_activity(pay_all, order, **options(1, 300))

    async with scene.worker(pay_all):
        runs = [await scene.start(script, order) for order in lists]
        assert [await run.result() for run in runs] == [0, 0]
    assert bank.paid == Counter(seller for seller in sellers if seller.startswith("seller"))
    assert bank.look_ups < 200 and len(bank.sizes) < 20
    assert await scene.reviews() == []


async def test_the_body_gets_only_what_needs_sending_and_the_caller_every_outcome(bank):
    pay, environment = batch_step(bank.url), OnceEnvironment(timeout=timedelta(seconds=30))
    await run_alone(pay, payouts(["a", "closed"]), environment=environment)
    outcomes = await run_alone(pay, payouts(["b", "a", "closed", "b"]), environment=environment)
    assert words(outcomes) == ["paid b", "paid a", "Declined", "paid b"]
    assert (bank.sizes, bank.paid) == ([2, 1], Counter("ab"))
    assert await run_alone(pay, []) == [] and len(bank.batches) == 2


async def test_items_that_were_not_taken_are_not_sent_and_one_query_says_so(bank):
    bank.takes = [lambda seller: seller in "ac"]
    outcomes = await run_alone(batch_step(bank.url, timedelta(0)), payouts("abcd"))
    assert words(outcomes) == ["paid a", "NotSent", "paid c", "NotSent"]
    assert bank.look_ups == 1


async def test_a_request_that_cannot_be_sent_is_refused_before_any_claim(bank):
    pay = batch_step(bank.url)
    for items, error in [
        ([Payout("a", 1), Payout("b"), Payout("a", 2)], RequestMismatch),
        ([Payout("a"), Payout("")], InvalidRequest),
        ({"a": Payout("a")}, InvalidRequest),
        (iter(lambda: Payout("a"), None), InvalidRequest),
    ]:
        with pytest.raises(error):
            await run_alone(pay, items)
    assert bank.sizes == []


@pytest.mark.parametrize(
    ("ending", "outcomes"),
    [
        (Declined("the whole file is bad"), ["found", "NotSent"]),
        (NotSent("no connection"), ["NotSent", "NotSent"]),
        (lambda references: {references[1]: Applied("said")}, ["found", "said"]),
        (lambda references: {"made up": Applied("said")}, ["found", "NotSent"]),
        (lambda references: dict.fromkeys(references, "ok"), ["found", "NotSent"]),
        (lambda references: dict.fromkeys(references, NotSent()), ["NotSent", "NotSent"]),
    ],
)
async def test_only_what_is_stated_for_an_item_settles_it(ending, outcomes):
    @guarded_batch(key="seller")
    async def pay(items: dict[str, Payout]) -> dict[str, Applied[str]]:
        if isinstance(ending, Exception):
            raise ending
        return ending(sorted(items, key=lambda reference: items[reference].seller))

    @status_query(pay, absent_after=timedelta(0))
    async def find(items: dict[str, Payout]):
        return {
            r: Applied("found") if item.seller == "a" else NotFound() for r, item in items.items()
        }

    assert words(await run_alone(pay, payouts("ab"))) == outcomes


async def test_an_item_that_the_query_leaves_out_is_never_given_as_a_failure():
    @guarded_batch(key="seller")
    async def pay(items: dict[str, Payout]) -> dict[str, Applied[str]]:
        raise TimeoutError

    @status_query(pay, absent_after=timedelta(0))
    async def find(items: dict[str, Payout]):
        return {}

    with pytest.raises(OutcomeUnknown, match="waits for a step's outcome"):
        await run_alone(pay, payouts("ab"), timeout=1)


async def test_a_provider_that_dedupes_items_gets_them_again_in_a_new_batch():
    sends = []

    @guarded_batch(key="seller", provider_dedupes_for=timedelta(days=1))
    async def pay(items: dict[str, Payout]) -> dict[str, Applied[str]]:
        sends.append((current_operation().id, set(items)))
        if len(sends) == 1:
            raise TimeoutError
        return dict.fromkeys(items, Applied("paid"))

    assert words(await run_alone(pay, payouts("ab"))) == ["paid", "paid"]
    (first, items), (second, again) = sends
    assert first != second and items == again


async def test_a_sync_batch_of_a_class(scene):
    paid = Counter()

    class Payer:
        @guarded_batch(key="seller")
        def pay(self, items: dict[str, Payout]) -> dict[str, Applied[str]]:
            paid.update(item.seller for item in items.values())
            raise TimeoutError

        @status_query(pay, absent_after=timedelta(0))
        def find(self, items: dict[str, Payout]):
            return dict.fromkeys(items, Applied("found"))

        @with_steps(pay)
        @activity.defn
        def pay_all(self, sellers: str) -> list[str]:
            return words(self.pay(payouts(sellers)))

    with ThreadPoolExecutor(1) as executor:
        async with scene.worker(Payer().pay_all, activity_executor=executor):
            found = await scene.run(
                lambda _: workflow.execute_activity("pay_all", "ab", **options(1))
            )
    assert (found, paid) == (["found", "found"], Counter("ab"))


async def test_an_item_can_be_undone_by_itself(scene, bank):
    pay, taken_back = batch_step(bank.url), []
    pay_all = pay_day(pay, list)

    @guarded(key="seller", undoes=pay)
    @activity.defn
    async def claw_back(seller: str) -> None:
        original = current_operation().original
        taken_back.append((original.request, original.result))

    async def script(order):
        await workflow.execute_activity(pay_all, order, **options())
        await workflow.execute_activity(claw_back, "b", **options())
        return await workflow.execute_activity(pay_all, order, **options())

    async with scene.worker(pay_all, claw_back):
        assert await scene.run(script, "ab") == ["paid a", "Undone"]
    assert taken_back == [(Payout("b"), "paid b")]


async def test_a_timeout_around_a_batch_stops_it_and_still_tells_each_outcome(bank):
    pay, bank.hold = batch_step(bank.url, timedelta(0)), asyncio.Event()
    bank.takes = [lambda seller: seller == "a"]

    @with_steps(pay)
    @activity.defn
    async def hurry() -> list[str]:
        async with asyncio.timeout(None) as limit:
            taken = asyncio.create_task(eventually(lambda: bank.rows))
            taken.add_done_callback(lambda _: limit.reschedule(0))
            return words(await pay(payouts("ab")))

    try:
        assert await OnceEnvironment(timeout=timedelta(seconds=30)).run(hurry) == [
            "paid a",
            "NotSent",
        ]
    finally:
        bank.hold.set()


async def test_a_batch_is_declared_with_its_items_type_and_is_no_activity(scene):
    @guarded_batch(key="seller")
    async def takes_a_list(items: list[Payout]) -> dict[str, Applied[str]]: ...

    @guarded_batch(key="seller")
    @activity.defn
    async def pay(items: dict[str, Payout]) -> dict[str, Applied[str]]: ...

    with pytest.raises(ConfigurationError, match=r"dict\[str, Payout\]"):
        scene.worker(pay_day(takes_a_list, list))
    with pytest.raises(ConfigurationError, match=r"with_steps\(pay\)"):
        scene.worker(pay)


async def test_resends_do_not_push_out_the_batch_that_took_an_item(monkeypatch):
    monkeypatch.setattr(callers, "_MOST_BATCHES", 2)
    batches, look_ups = [], []

    @guarded_batch(key="seller", provider_dedupes_for=timedelta(days=1))
    async def pay(items: dict[str, Payout]) -> dict[str, Applied[str]]:
        batches.append(current_operation().id)
        raise TimeoutError

    @status_query(pay, absent_after=timedelta(hours=1))
    async def find(items: dict[str, Payout]):
        look_ups.append(current_operation().id)
        is_shown = look_ups[-1] == batches[0] and len(look_ups) > 5
        return dict.fromkeys(items, Applied("paid")) if is_shown else NotFound()

    assert words(await run_alone(pay, payouts("a"))) == ["paid"]
    assert len(batches) == 2


async def test_not_sent_is_not_believed_of_a_batch_whose_client_knows_better():
    @guarded_batch(key="seller")
    async def pay(items: dict[str, Payout]) -> dict[str, Applied[str]]:
        # The HTTP client does this when another request of the same body may have had an effect.
        current_operation()._body.disproves = lambda error: True
        raise NotSent("The first part could not connect.")

    @status_query(pay, absent_after=timedelta(0))
    async def find(items: dict[str, Payout]):
        return dict.fromkeys(items, Applied("found"))

    assert words(await run_alone(pay, payouts("a"))) == ["found"]


COPIES = []  # These are weak references to the items that `pay_at_once` was given.


@guarded_batch(key="seller")
async def pay_at_once(items: dict[str, Payout]) -> dict[str, Applied[str]]:
    COPIES.extend(map(weakref.ref, items.values()))
    return {reference: Applied(payout.seller) for reference, payout in items.items()}


async def test_a_batchs_items_are_freed_without_the_garbage_collector():
    COPIES.clear()
    gc.disable()
    try:
        await run_alone(pay_at_once, payouts(map(str, range(100))))
        assert [copy() for copy in COPIES] == [None] * 100
    finally:
        gc.enable()


async def test_a_long_batch_lets_other_work_run_while_its_requests_are_built():
    turns, keys_by_turn = 0, Counter()

    def key(payout):
        keys_by_turn[turns] += 1
        return payout.seller

    @guarded_batch(key=key)
    async def pay(items: dict[str, Payout]) -> dict[str, Applied[None]]:
        return dict.fromkeys(items, Applied(None))

    paying = asyncio.create_task(run_alone(pay, payouts(map(str, range(1_000)))))
    while not paying.done():
        turns += 1
        await asyncio.sleep(0)
    assert len(paying.result()) == 1_000
    assert max(keys_by_turn.values()) < 100


@pytest.mark.parametrize("turns", range(1, 40, 3))
async def test_a_long_batch_that_is_cancelled_at_any_turn_sends_all_its_items_or_none(turns):
    COPIES.clear()

    @with_steps(pay_at_once)
    @activity.defn
    async def pay_all() -> bool:
        paying = asyncio.create_task(pay_at_once(payouts(map(str, range(300)))))
        for _ in range(turns):
            await asyncio.sleep(0)
        paying.cancel()
        await asyncio.wait([paying])
        return paying.cancelled()

    # The attempt is ended if the batch was sent and the cancellation has thrown its result away.
    was_called_off = False
    with suppress(OutcomeUnknown):
        was_called_off = await OnceEnvironment().run(pay_all)
    assert len(COPIES) == (0 if was_called_off else 300)
