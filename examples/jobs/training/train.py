"""Fits a network with one hidden layer to a sine, with a checkpoint after each epoch."""

import os
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

UNITS = 32
BATCHES = 400
SEED = int(os.environ.get("RIGBOOT_SEED", "0"))
EPOCHS = int(os.environ["RIGBOOT_STEPS"])


def forward(weights: Array, x: Array) -> tuple[Array, Array]:
    """Returns the hidden layer, and the error of each prediction."""
    slopes, offsets, outputs = weights
    hidden = np.tanh(x[:, None] * slopes + offsets)
    return hidden, hidden @ outputs - np.sin(x)


def loss(weights: Array) -> float:
    return float(np.mean(forward(weights, np.linspace(-3, 3, 200))[1] ** 2))


def run_epoch(epoch: int, rate: float) -> None:
    # All that an epoch needs is the checkpoint before it, so that it can be replayed alone.
    random = np.random.default_rng([SEED, epoch])
    if epoch == 1:
        weights = random.normal(size=(3, UNITS)) * [[1], [1], [0.1]]
    else:
        weights = np.load(f"weights-{epoch - 1}.npy")
    for x in random.uniform(-3, 3, (BATCHES, 32)):
        hidden, error = forward(weights, x)
        inner = error[:, None] * weights[2] * (1 - hidden**2)
        weights -= rate / len(x) * np.array([x @ inner, inner.sum(axis=0), error @ hidden])
    np.save(f"weights-{epoch}.npy", weights)
    print(f"epoch {epoch}: loss {loss(weights):.5f}")


def train() -> None:
    rate = 0.04 / 2 ** int(os.environ["RIGBOOT_SUBTASK"])
    replayed = os.environ.get("RIGBOOT_STEP")
    for epoch in [int(replayed)] if replayed else range(1, EPOCHS + 1):
        run_epoch(epoch, rate)


def choose() -> None:
    trained = [np.load(path) for path in Path("subtasks").glob(f"*/weights-{EPOCHS}.npy")]
    np.save("best.npy", min(trained, key=loss))


def check() -> None:
    best = loss(np.load("best.npy"))
    if not best < 0.01:
        sys.exit(f"even the best network has a loss of {best}")


{"train": train, "choose": choose, "check": check}[sys.argv[1]]()
