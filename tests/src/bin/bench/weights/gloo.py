"""One rank of gloo's all-to-all: a step for each line of the standard input."""

import sys

import torch
import torch.distributed as dist


def main() -> None:
    rank, senders, receivers, pair_bytes = map(int, sys.argv[2:])
    store = f"file://{sys.argv[1]}"
    dist.init_process_group("gloo", store, rank=rank, world_size=senders + receivers)
    nothing = [0] * (senders + receivers)
    sent = [0] * senders + [pair_bytes] * receivers if rank < senders else nothing
    taken = nothing if rank < senders else [pair_bytes] * senders + [0] * receivers
    source = torch.full((sum(sent),), rank + 1, dtype=torch.uint8)
    target = torch.zeros(sum(taken), dtype=torch.uint8)
    print("ready for 1", flush=True)
    for step, _ in enumerate(sys.stdin, 1):
        dist.all_to_all_single(target, source, taken, sent)
        print(f"done with {step}", flush=True)
        # Checking must not take the CPU from ranks that are still at work.
        dist.barrier()
        assert all((part == number).all() for number, part in enumerate(target.split(taken), 1))
        target.zero_()
        print(f"ready for {step + 1}", flush=True)


if __name__ == "__main__":
    main()
