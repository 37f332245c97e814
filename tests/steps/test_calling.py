"""Where a step may be called from, and with what."""

import asyncio
import contextvars
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta

import pytest
from pydantic import BaseModel, SecretStr
from temporalio import activity, workflow
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.testing import ActivityEnvironment

from temporal_once import (
    Applied,
    ConfigurationError,
    InvalidRequest,
    NotFound,
    OncePlugin,
    PluginMissing,
    RequestMismatch,
    StepsUnfinished,
    StoreUnavailable,
    guarded,
    status_query,
    with_steps,
)
from temporal_once._guard.steps.calling_thread import CallingThread
from temporal_once._store.store import SqlStore
from temporal_once.testing import OnceEnvironment
from tests.workflow.conftest import failure_of, options


@dataclass
class Invitation:
    guest: str
    text: str = "welcome"


class Mailer:
    def __init__(self):
        self.sent, self.threads, self.loses = [], set(), set()

    @guarded(key="guest")
    async def invite(self, invitation: Invitation) -> str:
        return self._send(invitation)

    @guarded(key="guest")
    def invite_sync(self, invitation: Invitation) -> str:
        self.threads.add(threading.get_ident())
        return self._send(invitation)

    def _send(self, invitation):
        self.sent.append(invitation.guest)
        if invitation.guest in self.loses:
            raise TimeoutError
        return f"mailed {invitation.guest}"

    @status_query(invite_sync, absent_after=timedelta(0))
    def find(self, invitation: Invitation):
        return Applied("found") if invitation.guest in self.sent else NotFound()

    @with_steps(invite_sync)
    @activity.defn
    def invite_all(self, guests: str) -> list[str]:
        self.threads.add(threading.get_ident())
        return [self.invite_sync(Invitation(guest)) for guest in guests]


def run_body(mailer, body):
    """Run a coroutine function as the body of an activity that has both of the mailer's steps."""

    @with_steps(mailer.invite, mailer.invite_sync)
    @activity.defn
    async def host() -> object:
        return await body()

    return OnceEnvironment(timeout=timedelta(seconds=30)).run(host)


async def test_a_sync_step_runs_in_its_activitys_thread(scene):
    mailer = Mailer()
    mailer.loses = {"b"}
    with ThreadPoolExecutor(1) as executor:
        async with scene.worker(mailer.invite_all, activity_executor=executor):
            receipts = await scene.run(
                lambda _: workflow.execute_activity("invite_all", "abc", **options(1))
            )
    assert (receipts, mailer.sent) == (["mailed a", "found", "mailed c"], ["a", "b", "c"])
    assert len(mailer.threads) == 1


async def test_a_sync_loop_that_outlives_its_timeout_mails_each_guest_once(scene):
    mailbox = Counter()

    @guarded(key="guest")
    def mail(guest: int) -> None:
        time.sleep(0.3)
        mailbox[guest] += 1

    @with_steps(mail)
    @activity.defn
    def mail_all(count: int) -> None:
        for guest in range(1, count + 1):
            mail(guest)

    with ThreadPoolExecutor(10) as executor:
        async with scene.worker(mail_all, activity_executor=executor):
            await scene.run(lambda _: workflow.execute_activity(mail_all, 15, **options(0, 2)))
    assert (mailbox, await scene.reviews()) == (Counter(range(1, 16)), [])


async def test_a_cancellation_of_a_sync_activity_is_no_steps_failure(scene):
    caught, is_sending = [], threading.Event()

    @guarded(key="guest")
    def mail(guest: str) -> None:
        is_sending.set()
        for _ in range(3000):
            activity.heartbeat()
            time.sleep(0.01)

    @status_query(mail, absent_after=timedelta(0))
    def find(guest: str):
        return NotFound()

    @with_steps(mail)
    @activity.defn
    def mail_all(guests: str) -> None:
        for guest in guests:
            try:
                mail(guest)
            except Exception as error:
                caught.append(error)

    more = options() | {"heartbeat_timeout": timedelta(seconds=3)}
    with ThreadPoolExecutor(2) as executor:
        async with scene.worker(mail_all, activity_executor=executor):
            run = await scene.start(lambda _: workflow.execute_activity(mail_all, "ab", **more))
            await asyncio.to_thread(is_sending.wait, 60)
            await run.cancel()
            await failure_of(run)
    assert (caught, await scene.states()) == ([], {"mail": "open"})


def test_a_sync_activity_with_steps_runs_in_a_unit_test():
    mailer, environment = Mailer(), OnceEnvironment()
    assert environment.run(mailer.invite_all, "ab") == ["mailed a", "mailed b"]
    assert environment.run(mailer.invite_all, "bc") == ["mailed b", "mailed c"]
    assert mailer.sent == ["a", "b", "c"]


async def test_steps_run_side_by_side_in_tasks_and_threads():
    mailer = Mailer()

    async def body():
        tasks = [mailer.invite(Invitation(guest)) for guest in "abca"]
        threads = [asyncio.to_thread(mailer.invite_sync, Invitation(guest)) for guest in "xyz"]
        return await asyncio.gather(*tasks, *threads)

    assert await run_body(mailer, body) == [f"mailed {guest}" for guest in "abcaxyz"]
    assert sorted(mailer.sent) == list("abcxyz")


async def test_a_step_in_the_wrong_place_is_refused_before_its_claim():
    mailer = Mailer()

    async def on_the_loop():
        return mailer.invite_sync(Invitation("a"))

    async def on_another_loop():
        return await asyncio.to_thread(asyncio.run, mailer.invite(Invitation("a")))

    async def without_the_context():
        call = contextvars.Context().run
        return await asyncio.to_thread(call, mailer.invite_sync, Invitation("a"))

    for body, kind, remedy in [
        (on_the_loop, InvalidRequest, "asyncio.to_thread"),
        (on_another_loop, InvalidRequest, "Make the activity async"),
        (without_the_context, PluginMissing, "copy_context"),
    ]:
        with pytest.raises(kind, match=remedy):
            await run_body(mailer, body)
    assert mailer.sent == []


async def test_a_step_inside_a_step_is_refused():
    mailer, refusals = Mailer(), []

    @guarded(key="guest")
    async def outer(guest: str) -> None:
        try:
            await mailer.invite(Invitation(guest))
        except InvalidRequest as error:
            refusals.append(error.message)

    @with_steps(outer, mailer.invite)
    @activity.defn
    async def host() -> None:
        await outer("a")

    await OnceEnvironment().run(host)
    assert "inside another step" in refusals[0] and mailer.sent == []


async def test_a_guarded_function_is_a_step_only_where_it_is_declared(scene):
    mailer = Mailer()

    @activity.defn
    async def undeclared(guest: str) -> str:
        return await mailer.invite(Invitation(guest))

    @with_steps(mailer.invite_sync)
    @activity.defn
    async def has_others(guest: str) -> str:
        return await mailer.invite(Invitation(guest))

    async with scene.worker(undeclared, has_others):
        for name in ("undeclared", "has_others"):
            run = await scene.start(
                lambda o, name=name: workflow.execute_activity(name, o, **options())
            )
            failure = (await failure_of(run)).cause
            assert failure.type == "PluginMissing" and "with_steps" in failure.message
    with pytest.raises(PluginMissing):
        ActivityEnvironment().run(mailer.invite_all, "a")
    assert mailer.sent == []


async def test_a_step_with_a_known_key_and_another_meaning_is_a_mismatch():
    mailer = Mailer()

    async def body():
        await mailer.invite(Invitation("a"))
        await mailer.invite(Invitation("a", "goodbye"))

    with pytest.raises(RequestMismatch, match="text"):
        await run_body(mailer, body)
    assert mailer.sent == ["a"]


class Login(BaseModel):
    user: str
    token: SecretStr


async def test_arguments_that_a_status_query_would_not_get_back_are_refused():
    sent = []

    @guarded(key="user")
    async def with_a_secret(login: Login) -> None:
        sent.append(login)

    @guarded(key="guest")
    async def unannotated(invitation) -> None:
        sent.append(invitation)

    for step, argument, field in [
        (with_a_secret, Login(user="a", token="hush"), "token"),
        (unannotated, Invitation("a"), "invitation"),
    ]:

        @with_steps(step)
        @activity.defn
        async def host() -> None:
            await step(argument)  # noqa: B023

        with pytest.raises(InvalidRequest, match=f"read: {field}"):
            await OnceEnvironment().run(host)
    assert sent == []


async def test_a_step_waits_for_the_store_and_opens_no_review(scene, monkeypatch):
    mailer, outages = Mailer(), Counter()

    def failing_at_first(name):
        real = getattr(SqlStore, name)

        async def method(self, *args):
            outages[name] += 1
            if outages[name] <= 2:
                raise StoreUnavailable("no connection")
            return await real(self, *args)

        monkeypatch.setattr(SqlStore, name, method)

    @with_steps(mailer.invite)
    @activity.defn
    async def host(guest: str) -> str:
        return await mailer.invite(Invitation(guest))

    failing_at_first("write")
    failing_at_first("read_call")

    async with scene.worker(host):
        assert (
            await scene.run(lambda _: workflow.execute_activity(host, "a", **options(1)))
            == "mailed a"
        )
    assert (mailer.sent, await scene.reviews()) == (["a"], [])


async def test_a_worker_refuses_steps_that_it_could_not_keep_apart_or_ask_about(scene):
    def named_send():
        @guarded(key="id")
        async def send(id: str) -> None: ...

        return send

    async def body() -> None: ...

    def worker(*steps, guard=lambda activity: activity):
        async def host() -> None: ...

        return scene.worker(guard(with_steps(*steps)(activity.defn(host))))

    with pytest.raises(ConfigurationError, match="Two guarded functions are named 'send'"):
        worker(named_send(), named_send())
    with pytest.raises(ConfigurationError, match="needs its instance"):
        worker(Mailer.invite_sync)
    with pytest.raises(ConfigurationError, match="cannot have steps"):
        worker(named_send(), guard=guarded(key=lambda: "one"))
    with pytest.raises(ConfigurationError, match="decorated with @guarded"):
        with_steps(body)
    with pytest.raises(ConfigurationError, match="in a list"):
        OncePlugin(scene.url, steps={"host": named_send()})


class TroubledCodec(PayloadCodec):
    def __init__(self):
        self.troubles = []

    async def encode(self, payloads):
        if self.troubles:
            await self.troubles.pop()()
        return list(payloads)

    async def decode(self, payloads):
        return list(payloads)


@pytest.mark.parametrize("trouble", ["the codec fails", "a timeout meets a slow codec"])
async def test_trouble_before_the_guard_reads_its_record_is_no_steps_failure(trouble):
    mailer, codec = Mailer(), TroubledCodec()

    @with_steps(mailer.invite)
    @activity.defn
    async def host() -> str:
        async def strike():
            if trouble == "the codec fails":
                raise ConnectionError
            timeout.reschedule(0)
            await asyncio.Event().wait()

        await mailer.invite(Invitation("a"))
        codec.troubles.append(strike)
        async with asyncio.timeout(None) as timeout:
            return await mailer.invite(Invitation("a"))

    converter = replace(DataConverter.default, payload_codec=codec)
    environment = OnceEnvironment(data_converter=converter, timeout=timedelta(seconds=60))
    assert (await environment.run(host), mailer.sent, codec.troubles) == ("mailed a", ["a"], [])


async def test_a_sync_batch_does_not_wait_for_a_thread_that_has_left():
    thread, ran = CallingThread(asyncio.get_running_loop()), []
    await asyncio.to_thread(thread.serve, asyncio.sleep(0))
    with pytest.raises(InterruptedError):
        await asyncio.wait_for(thread.run(lambda: ran.append("the batch")), 30)
    assert ran == []


@pytest.mark.parametrize("falls_back", [True, False])
async def test_a_body_that_gives_up_on_a_steps_thread_is_stopped(falls_back):
    mailer, is_sending, may_end = Mailer(), threading.Event(), threading.Event()

    @guarded(key="guest")
    def slow(guest: str) -> None:
        is_sending.set()
        may_end.wait(30)

    @with_steps(slow, mailer.invite)
    @activity.defn
    async def host() -> str:
        sending = asyncio.create_task(asyncio.to_thread(slow, "a"))
        await asyncio.to_thread(is_sending.wait, 30)
        try:
            await asyncio.wait_for(sending, 0)
        except TimeoutError:
            may_end.set()
            if falls_back:
                await mailer.invite(Invitation("a"))
        return "it timed out"

    with pytest.raises(StepsUnfinished, match="stopped waiting for a step in a thread"):
        await OnceEnvironment(timeout=timedelta(seconds=30)).run(host)
    assert mailer.sent == []
