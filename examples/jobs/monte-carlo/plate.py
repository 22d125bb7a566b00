"""The temperatures in a square plate that has one edge at 1 and three at 0.

A point's temperature is the chance that a random walk from it reaches the hot edge first.
"""

import os
import sys
from pathlib import Path

import numpy as np

SIDE = 32
# Each jump roughly halves the distance to the nearest edge.
JUMPS = 40


def sample() -> None:
    random = np.random.default_rng(int(os.environ["RIGBOOT_SEED"]))
    centres = (np.arange(SIDE) + 0.5) / SIDE
    shape = (int(os.environ["PARAMETER_WALKS"]), SIDE, SIDE)
    x = np.zeros(shape) + centres
    y = np.zeros(shape) + centres[:, None]
    for _ in range(JUMPS):
        reach = np.minimum(np.minimum(x, 1 - x), np.minimum(y, 1 - y))
        angle = random.random(shape, dtype=np.float32) * np.float32(2 * np.pi)
        x = x + reach * np.cos(angle)
        y = y + reach * np.sin(angle)
    ends_hot = y < np.minimum(np.minimum(x, 1 - x), 1 - y)
    np.save("plate.npy", ends_hot.mean(axis=0))


def merge() -> None:
    plates = [np.load(path) for path in Path("subtasks").glob("*/plate.npy")]
    np.save("mean.npy", np.mean(plates, axis=0))


def check() -> None:
    # Four such plates, one for each edge, add up to a plate at 1.
    mean = np.load("mean.npy").mean()
    if abs(mean - 0.25) > 0.01:
        sys.exit(f"the plate's mean is {mean}, and must be 0.25")


{"sample": sample, "merge": merge, "check": check}[sys.argv[1]]()
