"""What surrounds the activity's own function, or "body", while it runs.

`Body` is the guard's permission for the function to start, checked in the task or thread that runs
it. `CurrentOperation` is what the function can see of its operation. `ExecutorWork` tracks the work
that an async function hands to other threads.
"""

import asyncio
import functools
import inspect
import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload
from weakref import WeakValueDictionary

from msgspec import Struct, field
from temporalio import activity

from temporal_once import _sdk
from temporal_once._store.db.write_watch import WriteWatch, watching
from temporal_once.errors import ConfigurationError, NotSent, PluginMissing, ResultUnavailable

_UNUSED: Any = None
# The seconds between checks on a body's executor work. Waiting for the known pieces is not enough,
# because a task that the body left behind may submit another as soon as one has ended.
_POLL_EVERY = 0.05


class ExecutorWork(Struct, eq=False):
    """The work that one async body has given to its event loop's `run_in_executor`.

    Cancelling an `await` does not stop the thread behind it. That thread may still send the
    request, so the body has not stopped until the thread has. `asyncio.to_thread` and asgiref's
    `sync_to_async` both go through `run_in_executor`. Only the loop's own thread uses this class.
    """

    # Maps the executor's future for each piece of work to the future that the body awaits.
    _futures: dict[Future[Any], asyncio.Future[Any]] = field(default_factory=dict)
    is_cancelled: bool = False
    is_closed: bool = False  # Once it is set, new work from the body's context is not tracked.
    # True if the body never learned how some piece ended: it stopped awaiting a piece that had
    # started, or a piece failed after the body had ended.
    was_unheard: bool = False

    def add(self, piece: Future[Any], awaited: asyncio.Future[Any]) -> None:
        self._futures[piece] = awaited
        awaited.add_done_callback(functools.partial(self._on_awaited_done, piece))

    def _on_awaited_done(self, piece: Future[Any], awaited: asyncio.Future[Any]) -> None:
        if piece.cancel() or not awaited.cancelled():
            self._futures.pop(piece, None)
        else:
            self.was_unheard = True

    def is_running(self) -> bool:
        """Whether any piece is running, or is queued and may yet run."""
        if not self._futures:
            return False
        for piece, awaited in tuple(self._futures.items()):
            if awaited.done():  # Its done callback may not have run yet.
                self._on_awaited_done(piece, awaited)
        return any(
            not (piece.done() and awaited.done()) for piece, awaited in self._futures.items()
        )

    async def wait(self) -> None:
        while self.is_running():
            pieces = tuple(self._futures)
            await asyncio.sleep(_POLL_EVERY)
            self.was_unheard |= any(map(_has_failed, pieces))

    def cancel(self) -> None:
        """Keep queued pieces from starting. Those that have started cannot be stopped."""
        self.is_cancelled = True
        for piece in self._futures:
            piece.cancel()


def _has_failed(piece: Future[Any]) -> bool:
    return piece.done() and (piece.cancelled() or piece.exception() is not None)


class Body(Struct, eq=False):
    """Permission to run one guarded function once, starting before `start_by` on the loop's clock.

    The permission is checked at the last moment, because a sync activity may wait for a free thread
    until its lease has expired or its attempt has been cancelled.
    """

    loop: asyncio.AbstractEventLoop
    declaration: object
    in_thread: bool
    start_by: float
    is_cancelled: Callable[[], bool]
    started: bool = False
    # Runs on the event loop just before the function. A transactional send claims here.
    prepare: Callable[[], Coroutine[Any, Any, None]] | None = None
    executor_work: ExecutorWork = field(default_factory=ExecutorWork)
    # Detects a transactional body's writes through connections other than the guard's.
    watch: WriteWatch | None = None
    # The HTTP client sets this. It returns True for a refusal that cannot be trusted, because
    # another request of the same attempt may have had an effect.
    disproves: Callable[[BaseException], bool] | None = None
    _barred: bool = False
    # Only a sync function has these two. Its outcome arrives even if the attempt has ended by then.
    _lock: threading.Lock = _UNUSED
    thread_outcome: Future[tuple[Any, BaseException | None]] = _UNUSED

    def __post_init__(self) -> None:
        if self.in_thread:
            self._lock, self.thread_outcome = threading.Lock(), Future()

    def time_to_start(self) -> float:
        """Return for how many more seconds a request may leave."""
        return self.start_by - self.loop.time()

    def start(self) -> None:
        """Mark the function as started, or raise `NotSent` if it is too late to start."""
        if self._barred or self.time_to_start() <= 0 or self.is_cancelled():
            raise NotSent("The attempt was cancelled, or ran out of time, before it could start.")
        self.started = True

    def bar(self) -> None:
        """Keep the function from starting if it has not yet. After this, `started` is final."""
        if self.in_thread:
            with self._lock:
                self._barred = True
        self._barred = True

    async def run_in_task(
        self,
        function: Callable[..., Awaitable[Any]],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        if self.prepare:
            await self.prepare()
        self.start()
        watch_executors(self.loop)
        following, watched = (
            followed.set(self.executor_work),
            self.watch and watching.set(self.watch),
        )
        try:
            return await function(*args, **keywords)
        finally:
            followed.reset(following)
            if watched:
                watching.reset(watched)

    def _watched(self, function: Callable[[], Any]) -> Any:
        token = watching.set(self.watch)
        try:
            return function()
        finally:
            watching.reset(token)

    def run_in_thread(self, function: Callable[[], Any]) -> Any:
        outcome: tuple[Any, BaseException | None] = None, SystemExit()
        try:
            try:
                if self.prepare:
                    asyncio.run_coroutine_threadsafe(self.prepare(), self.loop).result()
                with self._lock:
                    self.start()
                outcome = self._watched(function), None
                return outcome[0]
            except BaseException as error:
                outcome = None, error
                raise
            finally:
                self.thread_outcome.set_result(outcome)
        finally:
            # Temporal can raise a cancellation in this thread at any line, even in the `finally`
            # above. The sender waits for the outcome, so make sure that it is set.
            if not self.thread_outcome.done():
                self.thread_outcome.set_result(outcome)


if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection

T = TypeVar("T")
Result = TypeVar("Result")
# Stores a named value unless that name is taken, and returns whichever value is stored.
Checkpointer = Callable[[str, Any], Awaitable[Any]]
NO_CHECKPOINTS: Mapping[str, Any] = MappingProxyType({})
_TEST_ENVIRONMENT = "unknown"  # The activity type that Temporal's `ActivityEnvironment` reports.
_NO_CHECKPOINTS_HERE = "A status query or a transactional activity cannot store checkpoints."


@dataclass(frozen=True)
class Original(Generic[Result]):
    """The operation that an undo reverses, decoded with the original activity's annotations.

    The arguments and the result are decoded only when they are read. If a deploy has changed one of
    their types, only the undos that read that part fail.
    """

    id: str
    checkpoints: Mapping[str, Any]
    _activity: str
    _args: Callable[[], tuple[Any, ...]]
    _result: Callable[[], Result] | None

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args()

    @property
    def request(self) -> Any:
        """The original's argument if it took exactly one, or else a tuple of all its arguments."""
        args = self.args
        return args[0] if len(args) == 1 else args

    @property
    def result(self) -> Result:
        if self._result is None:
            raise ResultUnavailable(f"The result of operation {self.id} could not be stored.")
        return self._result()


class CurrentOperation:
    """What a guarded activity or a status query can see of its operation.

    Get it from `current_operation()`.
    """

    __slots__ = (
        "_body",
        "_checkpointer",
        "_connection",
        "_original",
        "_took_connection",
        "checkpoints",
        "id",
        "undo_requested",
    )

    def __init__(
        self,
        id: str,
        checkpoints: Mapping[str, Any],
        original: Original[Any] | None,
        body: Body | None = None,
        checkpointer: Checkpointer | None = None,
        undo_requested: bool = False,
    ) -> None:
        self.id = id
        """A stable, opaque id, by default a UUID. Give it to the provider as its reference."""
        self.checkpoints = checkpoints
        """What this and earlier attempts stored with `checkpoint`."""
        self.undo_requested = undo_requested
        """In a status query: whether an undo is waiting for this operation's outcome."""
        self._original = original
        self._body = body
        self._checkpointer = checkpointer
        self._connection: Any = None
        self._took_connection = False

    @property
    def original(self) -> Original[Any]:
        """In an undo, the operation that it reverses."""
        if self._original is None:
            raise ConfigurationError("Only an activity declared with `undoes=` has an original.")
        return self._original

    @overload
    def original_of(self, activity: Callable[..., Awaitable[Result]]) -> Original[Result]: ...
    @overload
    def original_of(self, activity: Callable[..., Result]) -> Original[Result]: ...
    def original_of(self, activity: Callable[..., Any]) -> Original[Any]:
        """Like `original`, but typed with the result of `activity`, which this one must undo."""
        name = _sdk.activity_name(activity) or getattr(activity, "__name__", None)
        if name != self.original._activity:
            raise ConfigurationError(
                f"This activity undoes {self.original._activity}, not {activity!r}. Pass that."
            )
        return self.original

    @property
    def connection(self) -> "AsyncConnection":
        """In an async `transactional` activity, the connection that holds the record's transaction.

        Do not commit or roll back. The guard commits your writes together with the record.
        """
        connection: AsyncConnection = self._transaction(sync=False)
        return connection

    @property
    def sync_connection(self) -> "Connection":
        """Like `connection`, for a sync activity."""
        connection: Connection = self._transaction(sync=True)
        return connection

    async def checkpoint(self, name: str, value: T) -> T:
        """Durably store a JSON-like value under `name`, unless that name has a value already.

        Returns the stored value. Continue with that one, because an earlier attempt may have stored
        a different value and acted on it.
        """
        if self._checkpointer is None:
            raise ConfigurationError(_NO_CHECKPOINTS_HERE)
        stored: T = await self._checkpointer(name, value)
        self.checkpoints = {**self.checkpoints, name: stored}
        return stored

    def checkpoint_sync(self, name: str, value: T) -> T:
        """Like `checkpoint`, for a sync activity."""
        if self._body is None:
            raise ConfigurationError(_NO_CHECKPOINTS_HERE)
        if not self._body.in_thread:
            raise ConfigurationError("In an async activity, use `await checkpoint(...)`.")
        storing = self.checkpoint(name, value)
        return asyncio.run_coroutine_threadsafe(storing, self._body.loop).result()

    def _transaction(self, *, sync: bool) -> Any:
        if self._connection is None or self._body is None or self._body.in_thread != sync:
            raise ConfigurationError(
                "Declare the activity with `transactional=True`, and use `.connection` if it is "
                "async or `.sync_connection` if it is not."
            )
        self._took_connection = True
        return self._connection


current: ContextVar[CurrentOperation | None] = ContextVar("temporal_once", default=None)


def current_operation() -> CurrentOperation:
    """Return the operation that this guarded activity or status query is working on."""
    operation = current.get()
    if operation is None:
        raise PluginMissing("current_operation() works only in a guarded activity or status query.")
    return operation


class StepRunner(Protocol):
    """Guards the calls of guarded functions that one attempt of an activity with steps makes."""

    def call_async(
        self,
        declaration: object,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Awaitable[Any]: ...

    def call_sync(
        self,
        declaration: object,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any: ...


current_steps: ContextVar[StepRunner | None] = ContextVar("temporal_once.steps", default=None)
# The activities with `with_steps` in this process. The references are weak, because the workflow
# sandbox may import a module again for each run.
activities_with_steps: WeakValueDictionary[int, Any] = WeakValueDictionary()


def activity_with_steps(name: str) -> object:
    """Return the activity with steps that has this name, if this process has imported it."""
    alive = (reference() for reference in reversed(activities_with_steps.valuerefs()))
    return next((each for each in alive if _sdk.activity_name(each) == name), None)


def _permission_for(declaration: object) -> Body | None:
    """Return the guard's unused permission to run this function as an activity, if it gave one."""
    operation = current.get()
    body = operation._body if operation else None
    return body if body and body.declaration is declaration and not body.started else None


def _step_runner(function: object, name: str) -> StepRunner:
    """Return what guards this call as a step, or raise `PluginMissing`."""
    if runner := current_steps.get():
        return runner
    running = activity.info().activity_type if activity.in_activity() else None
    if running not in (None, _sdk.activity_name(function), _TEST_ENVIRONMENT):
        raise PluginMissing(
            f"{name} is guarded, and was called inside the activity {running}, which does not have "
            "it as a step on this worker. Declare that with `with_steps`, or with the `steps` of "
            "the worker's OncePlugin. Only an activity that may run again can have steps.",
            # During a deploy, a worker with the plugin may take the next attempt.
            non_retryable=not activity_with_steps(running or ""),
        )
    raise PluginMissing(
        f"{name} is guarded, and was called without its guard. Add OncePlugin to the worker's "
        "plugins, and run it as an activity or as a step of one. In a thread of your own, call it "
        "through contextvars.copy_context().run. In a unit test, use OnceEnvironment."
    )


def fail_closed(function: Callable[..., Any], declaration: Any) -> Callable[..., Any]:
    """Wrap a guarded function so that it runs only with the guard's permission.

    Otherwise a worker that lacks the plugin would run the function unguarded.
    """
    name = function.__qualname__

    @functools.wraps(function)
    async def in_task(*args: Any, **keywords: Any) -> Any:
        if body := _permission_for(declaration):
            return await body.run_in_task(function, args, keywords)
        steps = _step_runner(declaration.activity, name)
        return await steps.call_async(declaration, function, args, keywords)

    @functools.wraps(function)
    def in_thread(*args: Any, **keywords: Any) -> Any:
        if body := _permission_for(declaration):
            return body.run_in_thread(lambda: function(*args, **keywords))
        steps = _step_runner(declaration.activity, name)
        return steps.call_sync(declaration, function, args, keywords)

    return in_task if inspect.iscoroutinefunction(function) else in_thread


_NAME_LOOK_UPS = ("getaddrinfo", "getnameinfo", "gethostbyname", "gethostbyname_ex")
# Where to track the executor work of the body that is running in this context, if there is one.
followed: ContextVar[ExecutorWork | None] = ContextVar("temporal_once.work", default=None)


def watch_executors(loop: asyncio.AbstractEventLoop) -> None:
    """Wrap this loop's `run_in_executor`, so that each body's executor work can be tracked.

    The wrapper holds no state, and passes on unchanged every call from outside a body. So all the
    workers on a loop share one wrapper, and it can stay in place when they shut down.
    """
    if type(loop.run_in_executor) is not _RunInExecutor:
        try:
            loop.run_in_executor = _RunInExecutor(loop.run_in_executor)  # type: ignore[method-assign, assignment]
        except AttributeError:
            _warn_once(type(loop).__name__)


@functools.cache
def _warn_once(loop_type: str) -> None:
    logging.getLogger("temporal_once").warning(
        "The guard cannot follow threads that activities start through a %s. Run the worker on a "
        "Python subclass of it, or write blocking work as sync activities.",
        loop_type,
    )


class _RunInExecutor:
    """Replaces a loop's `run_in_executor`, and adds a body's calls to its `ExecutorWork`."""

    def __init__(self, wrapped: Callable[..., asyncio.Future[Any]]) -> None:
        self._wrapped = wrapped

    def __call__(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        work = followed.get()
        if work is None and current_steps.get() and isinstance(executor, ThreadPoolExecutor | None):
            holder: list[asyncio.Future[Any]] = []
            holder.append(self._wrapped(executor, _run_for_steps, holder, func, *args))
            return holder[0]
        if work is None or work.is_closed or not _may_have_effect(func):
            return self._wrapped(executor, func, *args)
        if executor is None:
            # The loop does not expose its default executor, so that executor's future is out of
            # reach. It is always a thread pool, so `_run_as` can report to a future of our own.
            piece: Future[Any] = Future()
            awaited = self._wrapped(None, _run_as, piece, func, *args)
        else:
            # This may be a process pool, which could not pickle the future that `_run_as` needs.
            # Capture the executor's own future instead.
            recorder = _Recorder(executor)
            awaited = self._wrapped(recorder, func, *args)
            piece = recorder.submitted
        work.add(piece, awaited)
        return awaited


_thread = threading.local()


def _run_for_steps(holder: list[asyncio.Future[Any]], function: Any, *args: Any) -> Any:
    _thread.awaited = holder
    try:
        return function(*args)
    finally:
        _thread.awaited = ()


def awaited_for_this_thread() -> Sequence[asyncio.Future[Any]]:
    """Return the future by which an activity with steps waits for this thread, if there is one.

    Read the sequence only on the event loop. The thread may begin before the future is put in it.
    """
    return getattr(_thread, "awaited", ())


class _Recorder(Executor):
    """Passes one `submit` on to the real executor, and keeps the future that it returns."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, fn: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        self.submitted = self._executor.submit(fn, *args, **keywords)
        return self.submitted


def _run_as(piece: Future[Any], function: Callable[..., Any], *args: Any) -> Any:
    """Run the function, and report its start and end on `piece`. Skip it if that is cancelled."""
    if not piece.set_running_or_notify_cancel():
        raise CancelledError
    try:
        result = function(*args)
    except BaseException as error:
        piece.set_exception(error)
        raise
    piece.set_result(None)
    return result


def _may_have_effect(function: Any) -> bool:
    """Whether this executor work could have an effect at the provider, and so must be tracked.

    A DNS look-up cannot. If a hung one were tracked, an attempt that never connected would be left
    in doubt.
    """
    if inspect.iscoroutinefunction(function):
        return False  # Either the loop refuses a coroutine function, or its code never runs.
    while isinstance(function, functools.partial):
        # `asyncio.to_thread` submits `partial(context.run, function, ...)`.
        in_context = isinstance(getattr(function.func, "__self__", None), Context)
        function = function.args[0] if in_context and function.args else function.func
    # In debug mode, asyncio wraps `getaddrinfo` in a function of this name.
    if getattr(function, "__name__", None) == "_getaddrinfo_debug":
        return False
    return all(function is not getattr(socket, name) for name in _NAME_LOOK_UPS)
