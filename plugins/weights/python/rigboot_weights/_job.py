"""The settings of a job."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from . import _native


@dataclass(frozen=True, kw_only=True)
class Job:
    """How a rank finds the others. What is left out comes from torchrun's or Slurm's variables.

    Each field is the flag of that name in `rigboot-weights send`. Without a `key_file`, the job's
    key is in the variable RIGBOOT_WEIGHTS_KEY.
    """

    at: str | None = None
    rank: int | None = None
    ranks: int | None = None
    senders: int | None = None
    key_file: str | os.PathLike[str] | None = None
    provider: Literal["efa", "verbs", "tcp", "shm"] | None = None
    device: str | None = None
    timeout: float = 60


class _Named(TypedDict):
    name: str


class Rule(_Named, total=False):
    """One `[[tensors]]` entry of a layout file."""

    shard: int
    shards: int
    sizes: Sequence[int]
    fuse: Sequence[str]
    fuse_dim: int
    block: tuple[int, int]


Layout = str | os.PathLike[str] | Sequence[Rule]


def native(job: Job | None, layout: Layout) -> _native.Job:
    if isinstance(layout, str | os.PathLike):
        return _native.Job(job or Job(), os.fspath(layout), "")
    return _native.Job(job or Job(), None, json.dumps({"tensors": list(layout)}))
