"""Fits a small network with DistributedDataParallel. Start it with torchrun."""

import json
import os
import socket
from pathlib import Path

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]
from torch import nn

STEPS = int(os.environ.get("PARAMETER_STEPS", "20"))
RATE = float(os.environ.get("PARAMETER_RATE", "0.05"))
SUBTASK = os.environ.get("RIGBOOT_SUBTASK", "0")
CHECKPOINT = Path.home() / "checkpoints" / f"distributed-{SUBTASK}.pt"


def save(model: nn.Module, step: int) -> None:
    """Replaces the checkpoint in one step, so that a crash leaves the one before."""
    CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)
    draft = CHECKPOINT.with_suffix(".part")
    torch.save({"step": step, "model": model.state_dict()}, draft)
    draft.replace(CHECKPOINT)


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    print(f"rank {rank} of {processes} runs on {socket.gethostname()}, with {device}")

    # DistributedDataParallel gives every process the weights of rank 0. The data differs.
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    shared = nn.parallel.DistributedDataParallel(model)
    for step in range(1, STEPS + 1):
        inputs = torch.randn(32, 8, device=device)
        loss = nn.functional.mse_loss(shared(inputs), inputs.sum(dim=1, keepdim=True))
        model.zero_grad()
        loss.backward()
        # Every process has the same mean gradient now, and takes the same step.
        with torch.no_grad():
            for weights in model.parameters():
                weights -= RATE * weights.grad
        if step % 5 == 0 or step == STEPS:
            total = loss.detach().clone()
            dist.all_reduce(total)
            if rank == 0:
                metrics = {"step": step, "loss": total.item() / processes, "processes": processes}
                print(f"step {step} of {STEPS}: loss {metrics['loss']:.4f}")
                save(model, step)
                Path("metrics.json").write_text(json.dumps(metrics) + "\n")
    if rank == 0:
        print(f"the checkpoint is {CHECKPOINT}")
    dist.barrier()
    dist.destroy_process_group()


main()
