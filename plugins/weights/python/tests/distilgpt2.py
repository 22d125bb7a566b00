"""Under torchrun with six ranks: four train with uneven rows, and two serve in parallel."""

import os
import sys

import torch
from safetensors import safe_open

from rigboot_weights import Job, Receiver, Rule, Sender

Tensors = dict[str, torch.Tensor]

JOB = Job(senders=4, timeout=300)
VERSIONS = [1, 2, 3]
TRAINING: list[Rule] = [{"name": "*.weight", "shard": 0}]
SERVING: list[Rule] = [
    {
        "name": "*.c_attn.weight",
        "fuse": [f"*.{x}.weight" for x in "qkv"],
        "fuse_dim": 1,
        "shard": 1,
    },
    {"name": "*.c_fc.weight", "shard": 1},
    {"name": "*.c_proj.weight", "shard": 0},
    {"name": "*.wte.weight", "shard": 0},
]


def trained(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * 1.03125 + 0.001


def rows(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    return tensor.tensor_split([len(tensor) * share // 10 for share in (1, 5, 7)])[rank]


def send(model: Tensors, rank: int) -> None:
    own = {}
    for name, tensor in model.items():
        if name.endswith("c_attn.weight"):
            for letter, part in zip("qkv", tensor.chunk(3, dim=1), strict=True):
                own[name.replace("c_attn", letter)] = rows(part, rank).contiguous()
        else:
            own[name] = (rows(tensor, rank) if name.endswith(".weight") else tensor).clone()
    with Sender(own, layout=TRAINING, job=JOB, staging_mb=16) as sender:
        for version in VERSIONS:
            assert sender.push() == version
            for tensor in own.values():
                tensor.copy_(trained(tensor))


def served(name: str, tensor: torch.Tensor, rank: int) -> torch.Tensor:
    if name.endswith("c_attn.weight"):
        return torch.cat([part.chunk(2, dim=1)[rank] for part in tensor.chunk(3, dim=1)], dim=1)
    if name.endswith("c_fc.weight"):
        return tensor.chunk(2, dim=1)[rank].bfloat16()
    return tensor.chunk(2)[rank] if name.endswith(("c_proj.weight", "wte.weight")) else tensor


def receive(model: Tensors, rank: int) -> None:
    def blank() -> Tensors:
        shards = {name: served(name, tensor, rank) for name, tensor in model.items()}
        return {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in shards.items()}

    versions = []
    with Receiver(blank(), spare=blank() if rank else None, layout=SERVING, job=JOB) as receiver:
        while version := receiver.wait():
            for name, tensor in model.items():
                wanted = served(name, tensor, rank).contiguous().view(torch.uint8)
                assert torch.equal(receiver.tensors[name].view(torch.uint8), wanted), name
                model[name] = trained(tensor)
            versions.append(version)
    print(f"{len(model)} tensors are right in versions {versions}")


def main() -> None:
    with safe_open(sys.argv[1], "pt") as file:
        model = {name: file.get_tensor(name) for name in file.offset_keys()}
    rank = int(os.environ["RANK"])
    if rank < 4:
        send(model, rank)
    else:
        receive(model, rank - 4)


if __name__ == "__main__":
    main()
