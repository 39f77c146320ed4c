"""Loads the batches of reals: picks each step's images, decodes them in workers, and shares them with the ranks.

Each machine has one pool of worker processes, which its first rank forks before importing torch, so no worker can touch
a card. The workers write pixels into a ring of slots in shared memory, from which every rank copies its own range.
The order of the images is a new shuffle for each pass over the data, and follows from the seed alone.
"""

import collections
import ctypes
import functools
import gc
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dnnlib.errors import InputError, ReportedError
from dnnlib.processes import die_with_parent
from dnnlib.terminal import RUN_LOG
from dnnlib.text import duration
from training.data.archive import DatasetAway
from training.data.dataset import Dataset

_MFD_CLOEXEC = 1
# The ring has slots for at least so many batches that are being decoded, besides two that are in use: the one that the
# ranks are copying, and the next.
_MIN_BATCHES_AHEAD = 2
_BATCHES_IN_USE = 2
_RETRY_SECONDS = 0.25
# On closing, the workers get this long to end by themselves, and as long again once they have been killed.
_EXIT_SECONDS = 1
# A task decodes at least this many bytes of pixels, since a smaller one would cost more to hand out than to do.
_MIN_TASK_BYTES = 1 << 20


class Ring(NamedTuple):
    """Slots for a few batches, which are used in turn. Any process of this user can open them by `path`."""

    path: str
    shape: tuple[int, ...]  # slots, images, and the shape of one
    inode: int

    def open(self) -> NDArray[np.uint8]:
        with self.file() as file:
            return np.memmap(file, np.uint8, "r+", shape=self.shape)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        with open(self.path, "r+b") as file:
            if os.fstat(file.fileno()).st_ino != self.inode:  # Another file has taken the descriptor's number.
                raise FileNotFoundError(f"The batches at {self.path} have been closed.")
            yield file


@contextmanager
def new_ring(*shape: int) -> Iterator[Ring]:
    """Yields a ring in a file that has no name. /dev/shm does not limit its size, and it cannot be left behind."""
    # Pythons that were built for an old glibc, as conda's are, lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"sg2-batches", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    try:
        os.ftruncate(descriptor, math.prod(shape))
        yield Ring(f"/proc/{os.getpid()}/fd/{descriptor}", shape, os.fstat(descriptor).st_ino)
    finally:
        os.close(descriptor)


_T = TypeVar("_T")
Indices = NDArray[np.int64]
_Problems = dict[str, str]  # why each image that was replaced could not be read
# A task under way, with the call that starts it again.
_Task = tuple[Future[_Problems], Callable[[], Future[_Problems]]]

# This is set only in a worker process.
_dataset: Dataset


class WorkerFailure(ReportedError):
    """A worker has died or is stuck. New ones may do better."""

    transient = True


class Patience(NamedTuple):
    """Decides how long the loader waits. Each function gets the seconds so far, and returns whether to wait on."""

    for_dataset: Callable[[float], bool] = lambda seconds: False  # while it is away
    for_worker: Callable[[float], bool] = lambda seconds: True


class Loader:
    """Decodes batches of images in worker processes, ahead of training."""

    def __init__(self, dataset: Dataset, workers: int, patience: Patience = Patience()) -> None:  # noqa: B008 (frozen)
        self._dataset = dataset
        self._patience = patience
        self.unreadable = dict(dataset.unreadable)  # the images that were replaced so far, with the cause
        self._workers = workers
        self._rings = ExitStack()
        gc.collect()  # A worker that freed a library's leftovers could wait for threads that it does not have.
        # Forked workers share the list of names, and leave no named semaphores behind if the rank is killed.
        self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (dataset,))
        others = set(multiprocessing.active_children())
        first_task = self._pool.submit(int)  # This forks them all.
        self._processes = set(multiprocessing.active_children()) - others
        with _noticing_deaths():
            self._await(first_task)

    def read(self, indices: Indices) -> NDArray[np.uint8]:
        """Returns the pixels of those images."""
        with new_ring(1, len(indices), *self._dataset.shape) as ring:
            next(self._fill(ring, [indices], ahead=0))
            return np.array(ring.open()[0])

    def load(self, batches: Iterable[Indices], size: int) -> "BatchStream":
        """Decodes batches of `size` images into a ring, which lasts until the next call or until the loader closes."""
        ahead = max(_MIN_BATCHES_AHEAD, self._workers // math.ceil(size / self._task_size(size)))
        self._rings.close()
        ring = self._rings.enter_context(new_ring(ahead + _BATCHES_IN_USE, size, *self._dataset.shape))
        return BatchStream(ring, self._fill(ring, batches, ahead).__next__)

    def close(self) -> None:
        """Ends the workers. It returns within seconds, even if one is stuck in a read from a dead server."""
        closing = threading.Thread(target=lambda: self._pool.shutdown(cancel_futures=True), daemon=True)
        closing.start()
        closing.join(_EXIT_SECONDS)
        if closing.is_alive():
            for process in self._processes:
                process.kill()
            closing.join(_EXIT_SECONDS)
        self._rings.close()

    def _task_size(self, batch: int) -> int:
        return max(_MIN_TASK_BYTES // self._dataset.shape.values, math.ceil(batch / self._workers))

    def _fill(self, ring: Ring, batches: Iterable[Indices], ahead: int) -> Iterator[None]:
        """Yields whenever the next batch is in its slot, with `ahead` more under way."""
        pending: collections.deque[list[_Task]] = collections.deque()
        size = self._task_size(ring.shape[1])
        with _noticing_deaths():
            for number, indices in enumerate(batches):
                parts = ((first, indices[first : first + size].tolist()) for first in range(0, len(indices), size))
                slot = number % ring.shape[0]
                starts = [functools.partial(self._start, ring, slot, *part) for part in parts]
                pending.append([(start(), start) for start in starts])
                if len(pending) > ahead:
                    self._collect(pending.popleft())
                    yield
            while pending:
                self._collect(pending.popleft())
                yield

    def _start(self, ring: Ring, slot: int, first: int, indices: list[int]) -> Future[_Problems]:
        return self._pool.submit(_decode, ring, slot, first, indices)

    def _collect(self, tasks: list[_Task]) -> None:
        for found in filter(None, [self._result(*task) for task in tasks]):
            self.unreadable |= found
            self._dataset.tolerate(self.unreadable)

    def _result(self, future: Future[_Problems], start_again: Callable[[], Future[_Problems]]) -> _Problems:
        with suppress(DatasetAway):  # This was begun some steps ago, and the dataset may be back by now.
            return self._await(future)
        began = time.monotonic()
        tries = 0
        while True:
            try:
                return self._await(start_again())
            except DatasetAway as absence:
                if not tries:
                    RUN_LOG.warning(f"{absence} Waiting for it.")
                if not self._patience.for_dataset(waited := time.monotonic() - began):
                    raise InputError(f"{absence} It has not come back in {duration(waited)}.") from None
            tries += 1
            time.sleep(_RETRY_SECONDS)

    def _await(self, future: Future[_T]) -> _T:
        waited = 0.0  # It is counted and not timed, so that time in which the whole job was suspended adds nothing.
        while not wait([future], _RETRY_SECONDS).done:
            if not self._patience.for_worker(waited := waited + _RETRY_SECONDS):
                raise WorkerFailure(f"A loader worker has not answered for {duration(waited)}.")
        return future.result()


class BatchStream(NamedTuple):
    """Batches that arrive in a ring's slots, in turn. Only the last two that were waited for are safe to read."""

    ring: Ring
    wait_for_next: Callable[[], None]


@contextmanager
def _noticing_deaths() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise WorkerFailure("A loader worker died, perhaps for lack of memory. Fewer --workers need less.") from None


def _start_worker(dataset: Dataset) -> None:
    global _dataset
    _dataset = dataset
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    threading.Thread(target=_obey_only_the_rank, daemon=True).start()


def _obey_only_the_rank() -> None:
    """Ends this worker when its rank dies or sends it SIGTERM, as the rank does when its pool breaks.

    Any other SIGTERM is ignored: a scheduler sends one to every process, and the step must still finish.
    """
    rank = multiprocessing.parent_process()
    assert rank is not None
    while rank.is_alive():
        if (sent := signal.sigtimedwait([signal.SIGTERM], 1)) and sent.si_pid == rank.pid:
            break
    os._exit(1)


def _decode(ring: Ring, slot: int, first: int, indices: list[int]) -> _Problems:
    problems: _Problems = {}
    size = _dataset.shape.values
    at_once = max(1, _MIN_TASK_BYTES // size)
    with ring.file() as file:
        file.seek((slot * ring.shape[1] + first) * size)
        for start in range(0, len(indices), at_once):
            pixels, found = _dataset.read_or_replace(indices[start : start + at_once])
            file.write(np.ascontiguousarray(pixels).data)
            problems |= found
    return problems


def batch_indices(seed: int, step: int, batch: int, dataset_size: int, offset: int = 0) -> NDArray[np.int64]:
    """Returns the images of that step. `offset` is the recipe's `image_offset`."""
    epochs, places = np.divmod(offset + np.arange(step * batch, (step + 1) * batch), dataset_size)
    return np.concatenate([shuffled(seed, int(e), dataset_size)[places[epochs == e]] for e in np.unique(epochs)])


@functools.lru_cache(maxsize=3)  # The loader may be an epoch ahead of the step.
def shuffled(seed: int, epoch: int, size: int) -> NDArray[np.int64]:
    """Returns one epoch's permutation. It sorts raw bits, which NumPy keeps across versions, unlike its shuffles."""
    return np.argsort(np.random.Philox(key=seed | epoch << 64).random_raw(size), kind="stable")
