"""The processes of one job, and every operation between them. A process that is alone does none.

Each operation begins with an all-gather of what each rank is doing. A rank that has failed sends its error
instead, which all then raise, so none is left waiting.
"""

import atexit
import os
import pickle
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from gtrain.distributed import launch
from gtrain.errors import InputError

Value = TypeVar("Value")
_TIMEOUT, _DEFAULT_MINUTES = "GTRAIN_TIMEOUT_MINUTES", 30
_SHORT = 1024  # bytes of an answer that go in one round
_FAILED = "an error"


class RankLostError(ConnectionError):
    """Another rank has ended, or cannot be reached."""


class Ranks:
    """The collective operations, which do nothing in a single process. All ranks must call them in step."""

    rank, size = 0, 1
    local: Sequence[int] = (0,)  # the ranks on this machine

    @property
    def share(self) -> slice:
        """This rank's part of items that are dealt out in turn."""
        return slice(self.rank, None, self.size)

    def gather(self, what: str, value: Value) -> list[Value]:
        """Return each rank's value. `what` names the call, so that ranks out of step are noticed."""
        return [value]

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Do the work on rank 0 alone, and return its result on all."""
        return work()

    def add_up(self, tensor: Tensor) -> None:
        """Replace the tensor by its sum over the ranks."""

    def copy_first(self, tensor: Tensor) -> None:
        """Replace the tensor by that of rank 0."""

    def join_rows(self, table: Tensor, bounds: Sequence[int]) -> None:
        """Complete a table of which rank r has filled the rows from `bounds[r]` up to `bounds[r + 1]`."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error on any rank end the block on all. The operations belong inside such a block."""
        yield

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """One rank of each machine runs the block before the others, which find its work in the cache."""
        if self.rank != self.local[0]:
            self.gather("preparation", None)
        yield
        if self.rank == self.local[0]:
            self.gather("preparation", None)


ALONE = Ranks()


class _Several(Ranks):
    """The collective operations over `torch.distributed`."""

    def __init__(self, timeout: timedelta) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._timeout = timeout
        self._groups: dict[str, Any] = {}
        self.busy = self._all_know = self._broken = False
        machine = socket.gethostname(), os.environ.get("GROUP_RANK")
        self.local = [rank for rank, its in enumerate(self.gather("the start", machine)) if its == machine]
        if torch.cuda.is_available() and not torch.cuda.is_initialized():  # else the script has chosen
            torch.cuda.set_device(self.local.index(self.rank) % torch.cuda.device_count())

    @contextmanager
    def _sending(self, device: str) -> Iterator[Any]:
        """Yield the process group for this kind of device. After a failed transfer, all later ones fail."""
        if self._broken:
            raise RankLostError("This job has lost a rank. Start it again.")
        self._broken = True
        with _noticing_loss(self.rank):
            if device not in self._groups:
                backend = "nccl" if device == "cuda" else "gloo"
                self._groups[device] = distributed.new_group(backend=backend, timeout=self._timeout)
            yield self._groups[device]
        self._broken = False

    def _answers(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        data, room = len(data).to_bytes(8) + data, _SHORT
        with self._sending("cpu") as group:
            while True:
                own = torch.frombuffer(bytearray(data[:room].ljust(room)), dtype=torch.uint8)
                parts = np.empty((self.size, room), np.uint8)
                distributed.all_gather(list(torch.from_numpy(parts)), own, group)
                if (longest := 8 + max(int.from_bytes(part[:8].data) for part in parts)) <= room:
                    return [pickle.loads(part[8:].data) for part in parts]
                room = longest

    def gather(self, what: str, value: Value) -> list[Value]:
        occasions, values = zip(*self._answers((what, value)), strict=True)
        if set(occasions) == {what}:
            return list(values)
        self._all_know = True
        if _FAILED not in occasions:
            raise RuntimeError(f"The ranks are out of step. They are at: {', '.join(occasions)}.")
        error = values[rank := occasions.index(_FAILED)]
        error.add_note(f"That happened on rank {rank}.")
        raise error

    def on_first(self, work: Callable[[], Value]) -> Value:
        box: list[Any] = [None if self.rank else work()]
        self.gather("a result of rank 0", None)
        with self._sending("cpu") as group:
            distributed.broadcast_object_list(box, 0, group)
        return box[0]

    def add_up(self, tensor: Tensor) -> None:
        self.gather(f"a sum of {tensor.numel()} values", None)
        with self._sending(tensor.device.type) as group:
            distributed.all_reduce(tensor, group=group)

    def copy_first(self, tensor: Tensor) -> None:
        whole = tensor.detach().contiguous().view(-1)
        self.join_rows(whole, [0, *[len(whole)] * self.size])
        if not tensor.is_contiguous():
            tensor.detach().copy_(whole.view_as(tensor))

    def join_rows(self, table: Tensor, bounds: Sequence[int]) -> None:
        self.gather(f"a table of {tuple(table.shape)} cut at {list(bounds)}", None)
        with self._sending(table.device.type) as group:
            for rank, (start, stop) in enumerate(pairwise(bounds)):
                if start < stop:
                    distributed.broadcast(table[start:stop], rank, group)

    @contextmanager
    def together(self) -> Iterator[None]:
        self.busy, self._all_know = True, False
        try:
            yield
            self.gather("the end", None)
        except BaseException as error:
            with suppress(RankLostError):
                if not self._all_know:
                    self._answers((_FAILED, _portable(error)))
                self._answers(None)  # wait for rank 0 to save: the launcher ends all once one exits
            raise
        finally:
            self.busy = False


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


@contextmanager
def _noticing_loss(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RankLostError(
            f"Rank {rank} has no contact with another rank, which has ended, cannot be reached, or was "
            f"silent for longer than {_TIMEOUT} allows. torch says: {cause}"
        ) from error


def join() -> Ranks:
    """Return the ranks that were launched with this process. A training inside another is alone."""
    if (distributed.get_world_size() if _has_group() else launch.place()[1]) == 1:
        return ALONE
    return ALONE if _several().busy else _several()


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@cache
def _several() -> _Several:
    timeout = _timeout()
    if not distributed.is_available() or not (_has_group() or os.environ.get("MASTER_PORT")):
        raise InputError("Several ranks need torch.distributed and MASTER_PORT. Start gtrain with torchrun.")
    if not _has_group():
        rank, size = launch.place()
        untyped: Any = distributed  # mypy sees neither of the two names
        with _noticing_loss(rank):
            store = next(untyped.rendezvous("env://", rank, size, timeout=timeout))[0]
            store = untyped.PrefixStore(_fresh_name(store, rank, size, timeout), store)
            distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        atexit.register(lambda: _has_group() and distributed.destroy_process_group())
    return _Several(timeout)


def _timeout() -> timedelta:
    given = os.environ.get(_TIMEOUT) or _DEFAULT_MINUTES
    with suppress(ValueError, OverflowError):
        if float(given) > 0:
            return timedelta(minutes=float(given))
    raise InputError(f"{_TIMEOUT}={given!r}: give a number of minutes above 0.")


def _fresh_name(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """Agree on a name that no earlier attempt had.

    torchrun keeps its store over a restart, so under their usual keys gloo finds the dead ranks' addresses.
    """
    own, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"gtrain/asks/{rank}", own)
        name = store.get(f"gtrain/answer/{own}").decode()
        store.add(f"gtrain/heard/{name}", 1)
        return name
    while store.add(f"gtrain/heard/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("Not all ranks have started.")
        for other in range(1, size):
            store.set(f"gtrain/answer/{store.get(f'gtrain/asks/{other}').decode()}", own)
        time.sleep(0.02)
    return own
