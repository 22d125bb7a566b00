"""The package as its users see it. Each rank is a thread, on the loopback."""

import inspect
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from rigboot_weights import Error, Job, Receiver, Rule, Sender, TcpFallbackWarning

PORTS = itertools.count(7000)
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def job() -> Job:
    return Job(at=f"127.0.0.1:{next(PORTS)}", timeout=20)


@pytest.fixture
def pool() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor() as pool:
        yield pool


def together(*calls: Callable[[], Any]) -> list[Any]:
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def pair(job: Job, sent: Any, held: Any, **options: Any) -> list[Any]:
    return together(partial(Sender, sent, job=job), partial(Receiver, held, job=job, **options))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_numpy_arrays_change_only_during_wait(
    job: Job, pool: ThreadPoolExecutor, provider: Any, in_place: bool
) -> None:
    sent = {"w": np.arange(6, dtype="f4").reshape(2, 3), "step": np.array(7), "no": np.zeros(0)}
    held = {"w": np.zeros((2, 3), "f2"), "step": np.array(0), "no": np.zeros(0)}
    sender, receiver = pair(replace(job, provider=provider), sent, held, in_place=in_place)
    with pytest.raises(TimeoutError):
        receiver.wait(0.05)
    for version in (1, 2):
        sent["w"] += 10
        push = pool.submit(sender.push)
        with pytest.raises(TimeoutError):
            push.result(0.3)
        assert held["w"][0, 0] == 10 * (version - 1)
        assert receiver.wait() == push.result() == version
        assert (held["w"] == sent["w"]).all() and held["step"] == 7
    sender.close()
    assert receiver.wait() is None


def test_only_a_rank_that_was_left_to_choose_warns_of_tcp(
    job: Job, pool: ThreadPoolExecutor
) -> None:
    with pytest.warns(TcpFallbackWarning, match="over TCP on lo, not over RDMA: ") as caught:
        joining = pool.submit(Sender, {"w": np.zeros(1)}, job=replace(job, provider="tcp"))
        receiver = Receiver({"w": np.zeros(1)}, job=job)
        sender = joining.result()
    assert [warning.filename for warning in caught] == [__file__]
    assert (sender.provider, sender.device) == (receiver.provider, receiver.device) == ("tcp", "lo")


def test_a_filter_that_forbids_tcp_fails_the_whole_job(job: Job, pool: ThreadPoolExecutor) -> None:
    joining = pool.submit(Sender, {"w": np.zeros(1)}, job=replace(job, provider="tcp"))
    with warnings.catch_warnings(), pytest.raises(TcpFallbackWarning):
        warnings.simplefilter("error", TcpFallbackWarning)
        Receiver({"w": np.zeros(1)}, job=job)
    with pytest.raises(Error, match="receiver 0: the weights go over TCP"):
        joining.result().push()


def test_a_spare_set_takes_the_next_version_and_the_last_one_outlives_a_failure(job: Job) -> None:
    sent, first, spare = ({"w": np.zeros(1000)} for _ in range(3))
    sender, receiver = pair(job, sent, first, spare=spare)
    for version in (1, 2, 3):
        sent["w"][:] = version
        assert sender.push() == version
        assert (receiver.tensors["w"] == version - 1).all()
        assert receiver.wait() == version
        assert (receiver.tensors["w"] == version).all()
    with pytest.raises(KeyError), sender:
        raise KeyError("loss")
    for _ in range(2):
        with pytest.raises(Error, match="sender 0: KeyError"):
            receiver.wait()
    assert receiver.tensors is spare and (spare["w"] == 3).all()


SENDER_THAT_DIES = """
import mmap, sys, tempfile
import numpy as np
from rigboot_weights import Job, Sender

file = tempfile.TemporaryFile()
file.truncate(64_000_000)
values = np.frombuffer(mmap.mmap(file.fileno(), 0), "u1")
sender = Sender({"w": values}, job=Job(at=sys.argv[1]), staging_mb=1)
values[:] = 1
sender.push()
values[:] = 2
# Reading the lost end of the mapping kills this process, after it has sent the rest.
file.truncate(63_000_000)
sender.push()
"""


@pytest.mark.parametrize(("in_place", "left"), [(False, [1]), (True, [1, 2])])
def test_the_last_version_outlives_a_sender_that_dies_unless_in_place(
    job: Job, in_place: bool, left: list[int], tmp_path: Path
) -> None:
    held = {"w": np.zeros(64_000_000, "u1")}
    command = [sys.executable, "-c", SENDER_THAT_DIES, str(job.at)]
    with subprocess.Popen(command, cwd=tmp_path) as sender:
        receiver = Receiver(held, in_place=in_place, job=job)
        assert receiver.wait() == 1
        with pytest.raises(Error, match="sender 0"):
            receiver.wait()
    assert sender.returncode == -signal.SIGBUS
    assert np.flatnonzero(np.bincount(held["w"][::1000])).tolist() == left


def test_copies_that_differ_fail_by_name(job: Job) -> None:
    copies, held = [np.ones(10_000), np.ones(10_000)], np.zeros(10_000)
    *senders, receiver = together(
        *(
            partial(Sender, {"w": copy}, job=replace(job, rank=rank, ranks=2))
            for rank, copy in enumerate(copies)
        ),
        partial(Receiver, {"w": held}, in_place=True, job=job),
    )
    calls = [receiver.wait, *(sender.push for sender in senders)]
    assert together(*calls) == [1, 1, 1]
    copies[1] += 1
    for caught in together(*(partial(pytest.raises, Error, call) for call in calls)):
        assert 'tensor "w": sender 0 and sender 1 should hold the same' in str(caught.value)
    assert (held == 1).all()


def test_a_version_that_was_not_collected_is_never_overwritten(job: Job) -> None:
    sent, first, spare = ({"w": np.zeros(9)} for _ in range(3))
    sender, receiver = pair(replace(job, timeout=3), sent, first, spare=spare)
    sent["w"] += 1
    sender.push()
    sent["w"] += 1
    with pytest.raises(Error, match="receiver 0 did not make room for version 2"):
        sender.push()
    assert not first["w"].any()
    assert receiver.wait() == 1 and (receiver.tensors["w"] == 1).all()


def test_every_16_bit_value_converts_as_in_pytorch(job: Job) -> None:
    torch.manual_seed(1)
    short = torch.arange(-(2**15), 2**15).short()
    long = torch.randint(-(2**31), 2**31, (2**20,)).int()
    cases = {
        f"{source} {target}": ((long if source == torch.float32 else short).view(source), target)
        for source, target in itertools.product(FLOATS, FLOATS)
    }
    sent = {name: values for name, (values, _) in cases.items()}
    held = {name: torch.zeros(len(values), dtype=to) for name, (values, to) in cases.items()}
    sender, receiver = pair(job, sent, held)
    together(sender.push, receiver.wait)
    for name, (values, target) in cases.items():
        wanted, is_number = values.to(target), ~values.isnan()
        assert torch.equal(held[name].isnan(), ~is_number)
        assert torch.equal(*(t[is_number].view(torch.uint8) for t in (held[name], wanted))), name


@pytest.mark.parametrize("dtype", FLOATS)
def test_fp8_blocks_across_senders_match_pytorch(
    job: Job, dtype: torch.dtype, tmp_path: Path
) -> None:
    torch.manual_seed(1)
    whole = torch.randn(384, 512).to(dtype)
    held = {"w": torch.zeros(384, 512, dtype=torch.float8_e4m3fn), "w_scale_inv": torch.zeros(3, 4)}
    layout = tmp_path / "layout.toml"
    layout.write_text("[[tensors]]\nname = 'w'\nshard = 0")
    *senders, receiver = together(
        *(
            partial(Sender, {"w": part}, layout=layout, job=replace(job, rank=rank, ranks=2))
            for rank, part in enumerate(whole.chunk(2))
        ),
        partial(Receiver, held, job=job),
    )
    for _ in range(2):
        whole /= 3
        together(receiver.wait, *(sender.push for sender in senders))
        blocks = whole.float().view(3, 128, 4, 128)
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-12) / 448
        wanted = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(384, 512)
        assert torch.equal(held["w_scale_inv"], scales.view(3, 4))
        assert torch.equal(held["w"].view(torch.uint8), wanted.view(torch.uint8))


def test_what_cannot_be_written_in_place_is_refused_by_name(job: Job) -> None:
    tied, freed = torch.zeros(4), torch.zeros(4)
    freed.untyped_storage().resize_(0)
    for tensors, wanted in [
        ({"w": np.zeros((2, 3)).T}, "'w' is not contiguous"),
        ({"w": torch.zeros(2, 3).T}, "'w' is not contiguous"),
        ({"w": np.frombuffer(b"12345678")}, "'w' is read-only"),
        ({"w": np.zeros(2, ">f4")}, "'w' has the type >f4"),
        ({"w": torch.zeros(2, device="meta")}, "'w' is on meta"),
        ({"w": freed}, "'w' has lost its storage"),
        ({"w": [1.0]}, "'w' is neither"),
        ({"w": tied, "head": tied[2:]}, "'w' and 'head' share memory"),
    ]:
        with pytest.raises((TypeError, ValueError), match=wanted):
            Receiver(tensors, job=job)
    with pytest.raises(ValueError, match="'w' differs between the two sets"):
        Receiver({"w": tied}, spare={"w": tied.half()}, job=job)
    with pytest.raises(ValueError, match="not both"):
        Receiver({"w": tied}, spare={"w": tied.clone()}, in_place=True, job=job)
    rule: Rule = {"name": "w", "shards": 2}
    with pytest.raises(Error, match="need `shard`"):
        Sender({"w": tied}, layout=[rule], job=job)
    with pytest.raises(Error, match='tensor "v": no sender has it'):
        pair(job, {"w": tied}, {"v": torch.zeros(4)})


def test_a_parameter_that_got_new_storage_is_not_sent_stale(job: Job) -> None:
    weight = torch.nn.Parameter(torch.ones(4))
    sender, _receiver = pair(job, {"w": weight}, {"w": torch.zeros(4)})
    weight.data = torch.zeros(4)
    with pytest.raises(ValueError, match="'w' has moved"):
        sender.push()


def test_an_entry_that_was_bound_anew_is_not_sent_stale(job: Job) -> None:
    shards = {"w": np.ones(4)}
    sender, _receiver = pair(job, shards, {"w": np.zeros(4)})
    shards["w"] = shards["w"] + 1
    with pytest.raises(ValueError, match="'w' has moved"):
        sender.push()


def interrupt_once_blocked() -> None:
    """Sends SIGINT once the main thread has let go of the interpreter inside a native call."""
    main = threading.main_thread().ident
    assert main is not None
    while True:
        source = inspect.getframeinfo(sys._current_frames()[main]).code_context or [""]
        if "return self._native." in source[0]:
            os.kill(os.getpid(), signal.SIGINT)
            return
        time.sleep(0.01)


def test_ctrl_c_ends_a_wait_and_a_push(job: Job) -> None:
    # What a script starts in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sender, receiver = pair(job, {"w": np.ones(1)}, {"w": np.zeros(1)})
    for call in (receiver.wait, sender.push):
        threading.Thread(target=interrupt_once_blocked, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            call()
    with pytest.raises(Error, match="sender 0: it was interrupted"):
        receiver.wait()
