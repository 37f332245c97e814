"""Notices that the store has lost commits or that its clock has stepped, and allows for both.

The guard reads records only through `CorrectedStore`. Otherwise a path that forgot the correction
could take a step of the clock as proof that a sender has stopped.

In names such as `gap_ended_at`, a gap is a period whose commits were lost. It ends when it is
noticed, and is "open" for as long as its review is.
"""

import asyncio
import logging
import math
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from temporal_once._rules.operations.callers import has_sender
from temporal_once._rules.operations.proof import with_safe_times
from temporal_once._rules.operations.record import Policy, Record
from temporal_once._rules.operations.trust import RestoreMarker, StoreStatus
from temporal_once._store.store_interface import Store
from temporal_once.errors import StoreUnavailable

logger = logging.getLogger("temporal_once")
COPY_IS_RUNNING = (
    "A copy of this store is running too, and each could send what the other has sent. So nothing "
    "is sent. Give all workers one database, and they go on three sweeps after the other falls "
    "silent."
)

# A worker remembers only its last commit in each slot of time, to check later that the store still
# has it. A failover takes longer than a slot, so a commit from after the failover cannot displace
# the last one from before it.
_SLOT = 0.05
_MOST_COMMITS = 2_000
# A jump of the database's clock by more than this many seconds counts as a step.
_CLOCK_TOLERANCE = 0.25
_CLOCK_DRIFT = 0.0005  # NTP slews a clock by at most this many seconds per second.


class _Commit(Struct, frozen=True, gc=False):
    """A write that the store acknowledged to this worker, and so must still have."""

    record: Record
    at: float  # When it was acknowledged, on the event loop's clock.
    clock_offset: float  # The database's clock was then ahead of the loop's by at least this.
    retention: float | None


class RestoreDetector:
    """Compares the store with what this worker remembers: restore markers, commits and the time."""

    status: StoreStatus  # The store's status at the last check.

    def __init__(self, store: Store, time_asleep: Callable[[], float] = float) -> None:
        """`time_asleep` grows while the machine is suspended, when the event loop's clock stops."""
        self._store, self._time_asleep = store, time_asleep
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a new process would. The database may then hold another store."""
        self._slept = self._time_asleep()
        self._woke_at: float | None = None  # The end of the last sleep, on the database's clock.
        self.checked_epoch: int | None = None  # The store's `epoch` at the last check.
        # These effects have no record, and audits have found them. They are kept in memory, so that
        # a first call needs no read to learn that it is not one of them.
        self.unrecorded: frozenset[str] = frozenset()
        self._is_wrong = False
        self._unrecorded_revision: float | None = None
        self._markers: list[RestoreMarker] = []
        self._commits: dict[float, _Commit] = {}
        self._checking: asyncio.Future[None] | None = None
        self._identity: str | None = None
        # The least and the most by which the database's clock can be ahead of the event loop's, and
        # the loop's time when that was measured. It is a range because each query takes time.
        self._offset = -math.inf, math.inf, 0.0
        # After a step, the time that the database's clock would have shown without it. This is None
        # again once the step has been recorded in the store.
        self._left_off_at: float | None = None
        # A step that is smaller than the range of `_offset` cannot be detected. `_leeway` is the
        # most that may have been missed, and lengthens the wait for proof on each record that was
        # created up to `_leeway_until`.
        self._leeway, self._leeway_until = 0.0, -math.inf

    def remember(self, marker: RestoreMarker) -> None:
        """Have the next check confirm that the store holds this restore marker."""
        self._markers.append(marker)

    async def add_restore_marker(self) -> RestoreMarker:
        """Commit a new restore marker, for the caller to copy to Temporal."""
        # Check first. Otherwise the new marker would hide the loss of the previous one.
        await self.check()
        self.remember(marker := await self._store.add_restore_marker())
        # A failover since that check must be noticed now, before the new marker replaces the
        # previous one in Temporal.
        await self.check_afresh()
        return marker

    def acknowledged(self, record: Record, policy: Policy, now: float) -> None:
        """Remember a commit, so that the next check can tell whether the store has lost it."""
        slot = now // _SLOT
        if slot not in self._commits and len(self._commits) >= _MOST_COMMITS:
            del self._commits[next(iter(self._commits))]
        self._commits[slot] = _Commit(record, now, self._offset[0], policy.retention)

    def seconds_since_commit(self) -> float:
        """How long ago this process last wrote a record."""
        latest = next(reversed(self._commits.values()), None)
        return asyncio.get_running_loop().time() - latest.at if latest else math.inf

    def require_no_copy(self) -> None:
        if self.status.is_stopped:
            raise StoreUnavailable(COPY_IS_RUNNING)

    def is_wary(self) -> bool:
        """Whether the store is known to be wrong, or a restore may not have been noticed yet."""
        return self._is_wrong or self.checked_epoch != self._store.epoch

    def is_behind(self) -> bool:
        """Whether the database may have been replaced since the last check."""
        return self.checked_epoch != self._store.epoch

    def has_gap_since(self, known_end: float | None) -> bool:
        """Whether lost commits are under review, or `gap_ended_at` is no longer `known_end`."""
        return self.status.gap_is_open or self.status.gap_ended_at != known_end

    async def catch_up(self) -> None:
        """Run a check if the database may have been replaced, or its clock has just stepped."""
        while self.is_behind() or self._left_off_at is not None:
            await self.check()

    async def check(self) -> None:
        """Look for lost commits and clock steps. Concurrent callers share one check."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.ensure_future(self._check())
        await asyncio.shield(self._checking)

    async def check_afresh(self) -> None:
        """As `check`, but never share a check that began before this call, and read too early."""
        if self._checking and not self._checking.done():
            await asyncio.wait([self._checking])
        await self.check()

    async def _check(self) -> None:
        epoch, markers, commits = self._store.epoch, list(self._markers), dict(self._commits)
        status = await self._read_status()
        lost = [m.at for m in markers if m != status.witness and await self._store.lacks(m)]
        found = await asyncio.gather(*(self._store.read(c.record.id) for c in commits.values()))
        lost += [
            commit.at + self._offset[0]
            for commit, record in zip(commits.values(), found, strict=True)
            if _is_lost(commit, record, status.now)
        ]
        if lost and (status.gap_ended_at is None or status.gap_ended_at < max(lost)):
            logger.error("The store has lost commits. Providers will be asked before any send.")
            summary = "The store lacks commits that it had acknowledged, as after a restore."
            await self._store.report_gap(max(lost), summary)
            status = await self._read_status()
        if status.unrecorded_revision != self._unrecorded_revision:
            self.unrecorded = await self._store.unrecorded_effects()
            self._unrecorded_revision = status.unrecorded_revision
        self.status, self.checked_epoch = status, epoch
        has_met_a_copy = status.copy_silent_at is not None
        self._is_wrong = status.gap_is_open or has_met_a_copy or bool(self.unrecorded)
        self._markers[: len(markers)] = [status.witness] if status.witness else []
        if lost or len(commits) > 1:
            # Forget the commits that have been checked. If none was lost, keep the latest, since
            # this worker may write nothing else before the next restore.
            for slot in list(commits)[: None if lost else -1]:
                if self._commits.get(slot) is commits[slot]:
                    del self._commits[slot]

    async def _read_status(self) -> StoreStatus:
        before = asyncio.get_running_loop().time()
        status = await self._store.status()
        self._compare_clocks(status.now, before)
        while (left_off_at := self._left_off_at) is not None:
            await self._store.report_clock_step(left_off_at)
            status = await self._store.status()
            if self._left_off_at == left_off_at:
                # Clearing `checked_epoch` keeps callers of `catch_up` waiting until `_check` has
                # put the step in `self.status`.
                self._left_off_at = self.checked_epoch = None
        self._identity = self._identity or status.identity
        if status.identity != self._identity:
            raise StoreUnavailable(
                "The database now holds another store than the one this worker started on. Point "
                "it at the right database, and restart it."
            )
        return status

    async def correct(self, found: Record, began: float, lease: float) -> Record:
        """Adjust a new snapshot, so that no lost commit or clock step shortens a wait for proof.

        `began` is the event loop's time just before the record was read.
        """
        self._compare_clocks(found.read_at, began)
        await self.catch_up()
        found = with_safe_times(found, lease, self.status)
        if self._woke_at is not None:
            # A request may have slept with this machine, and be on its way only now.
            found = with_safe_times(
                found,
                lease,
                replace(self.status, clock_stepped_at=self._woke_at, possible_steps=()),
            )
        if found.stops_at is not None and found.created_at <= self._leeway_until:
            return replace(found, stops_at=found.stops_at + self._leeway)
        return found

    def now(self) -> float:
        """Estimate the database's current time. The estimate may be early, but is not late."""
        return asyncio.get_running_loop().time() + self._offset[0]

    def _compare_clocks(self, now: float, before: float) -> None:
        """Narrow the known offset between the two clocks, or notice that it has jumped.

        The database gave the time `now` in a query that began at `before` on the event loop's
        clock.
        """
        after = asyncio.get_running_loop().time()
        low, high = now - after, now - before
        known_low, known_high, at = self._offset
        if low > known_high and (slept := self._time_asleep() - self._slept) > _CLOCK_TOLERANCE:
            # It is the event loop's clock that has stood still, and not the database's that jumped.
            self._slept, self._woke_at = self._slept + slept, now
            known_low, known_high = known_low + slept, known_high + slept
        drift = _CLOCK_DRIFT * abs(after - at)
        both = max(low, known_low - drift), min(high, known_high + drift)
        self._offset = (*both, after) if both[0] <= both[1] else (low, high, after)
        if both[0] - both[1] > _CLOCK_TOLERANCE:
            logger.warning("The database's clock has stepped. Waits for proof start again.")
            self._left_off_at = max(after + known_high, self._left_off_at or 0)
        elif _CLOCK_TOLERANCE < low - known_low < math.inf:
            self._leeway, self._leeway_until = self._leeway + low - known_low, now


def _is_lost(commit: _Commit, found: Record | None, now: float) -> bool:
    ours = commit.record
    if commit.retention and now > commit.at + commit.clock_offset + commit.retention / 2:
        return False  # The record may have been purged, so its absence would prove nothing.
    if found is None or found.revision < ours.revision:
        return True
    return found.revision == ours.revision and found.owner != ours.owner


class CorrectedStore:
    """The part of `Store` that the guard uses, with times corrected by the restore detector."""

    def __init__(
        self,
        store: Store,
        restore_detector: RestoreDetector,
        lease: float,
        namespace: str = "",
    ) -> None:
        self._store, self._restore_detector, self.lease = store, restore_detector, lease
        self._namespace = namespace
        self.write = store.write
        self.note = store.note
        self.read_call = store.read_call
        self.change_call = store.change_call
        self.declare = store.declare
        self.settle_scope = store.settle_scope
        self.add_caller = store.add_caller
        self.transaction = store.transaction

    async def read(self, id: str) -> Record | None:
        began = asyncio.get_running_loop().time()
        if found := await self._store.read(id):
            return await self.corrected(found, began)
        # The record may be missing because of a restore, which must be noticed before we act.
        await self._restore_detector.catch_up()
        return None

    async def sent_by(
        self, workflow_id: str | None, sender: str, *, only_unusual: bool = False
    ) -> list[Record]:
        """Return, oldest first, the workflow's records that have a sender whose id begins so."""
        ids = await self._store.sent_by(self._namespace, workflow_id, sender, only_unusual)
        found = await asyncio.gather(*map(self.read, ids))
        return [record for record in found if record and has_sender(record, sender)]

    async def corrected(self, record: Record, began: float) -> Record:
        """Correct a record from a query that started at `began`, on the event loop's clock."""
        return await self._restore_detector.correct(record, began, self.lease)
