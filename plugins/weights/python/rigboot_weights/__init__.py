"""Moves model weights from one set of ranks to another, by one-sided writes from all to all.

Each rank registers its NumPy arrays or PyTorch CPU tensors once. Senders then call `push()` after
each step, and receivers `wait()`.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from . import _native
from ._arrays import Arrays, check_apart
from ._job import Job, Layout, Rule, native
from ._native import Error
from ._transport import TcpFallbackWarning, announce

__all__ = ["Error", "Job", "Receiver", "Rule", "Sender", "TcpFallbackWarning"]

_Tensor = TypeVar("_Tensor")


def _cause(error: BaseException | None) -> str | None:
    return None if error is None else repr(error)


class Sender:
    """A rank that has the weights. Making one waits until all ranks have their schedule."""

    def __init__(
        self,
        tensors: Mapping[str, Any],
        *,
        layout: Layout = (),
        job: Job | None = None,
        staging_mb: int = 64,
    ) -> None:
        self._arrays = Arrays(tensors, to_write=False)
        self._native = _native.Sender(native(job, layout), self._arrays.found, staging_mb)
        self.provider, self.device = announce(self._native)

    def push(self) -> int:
        """Sends the tensors' present values, which must not change meanwhile.

        Returns the version's number, from 1, once every receiver has checked all of it. Raises
        `Error` if another sender has other values for a tensor that both should hold.
        """
        self._arrays.check_unmoved()
        return self._native.push()

    def close(self) -> None:
        """Leaves the job. Sender 0 thereby ends it."""
        self._native.close(None)

    def __enter__(self) -> "Sender":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._native.close(_cause(error))


class Receiver(Generic[_Tensor]):
    """A rank whose tensors are written. Making one waits until all ranks have their schedule.

    Alone, `tensors` change only during `wait()`, and only once a version has arrived whole in a
    hidden copy of them. `in_place` saves that copy's memory, but a failure then leaves a mixture.
    With `spare`, a second set like them, the next version arrives in one set while the other is
    read.
    """

    def __init__(
        self,
        tensors: Mapping[str, _Tensor],
        *,
        spare: Mapping[str, _Tensor] | None = None,
        in_place: bool = False,
        layout: Layout = (),
        job: Job | None = None,
    ) -> None:
        if in_place and spare is not None:
            raise ValueError("choose `spare` or `in_place`, not both")
        self._sets = [tensors] if spare is None else [spare, tensors]
        self._arrays = [Arrays(one, to_write=True) for one in self._sets]
        first, last = ({a.description() for a in self._arrays[at].found} for at in (0, -1))
        if first != last:
            raise ValueError(f"tensor {min(first ^ last)[0]!r} differs between the two sets")
        buffers = [arrays.found for arrays in self._arrays]
        check_apart(array for buffer in buffers for array in buffer)
        self._native = _native.Receiver(native(job, layout), buffers, in_place)
        self.provider, self.device = announce(self._native)

    @property
    def tensors(self) -> Mapping[str, _Tensor]:
        """The set with the version that `wait()` last returned, and before that the first set.

        After an `Error` it is still whole, unless the receiver is `in_place`.
        """
        return self._sets[(self._native.version() - 1) % len(self._sets)]

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the next version's number once it is whole, or None if the job has ended.

        Raises TimeoutError, with `tensors` unchanged, if there is none after `timeout` seconds.
        """
        for arrays in self._arrays:
            arrays.check_unmoved()
        return self._native.wait(timeout)

    def close(self) -> None:
        """Leaves the job. Nothing is written afterwards, and a further push fails."""
        self._native.close(None)

    def __enter__(self) -> "Receiver[_Tensor]":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._native.close(_cause(error))
