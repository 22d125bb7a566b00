"""Writes pytorch.safetensors, beside this script: PyTorch's own conversions of awkward values."""

from pathlib import Path

import torch
from safetensors.torch import save_file

TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
BLOCK = (4, 16)


def around_ties(values: torch.Tensor) -> torch.Tensor:
    """The values, the points half way between them, and the floats next to those points."""
    values = values[values.isfinite()].double().unique()
    ties = ((values[1:] + values[:-1]) / 2).float()
    far = torch.tensor(torch.inf)
    return torch.cat([values.float(), ties, ties.nextafter(far), ties.nextafter(-far)])


def quantise(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = [], []
    for band in matrix.float().split(BLOCK[0]):
        blocks = band.split(BLOCK[1], dim=1)
        scales.append(torch.stack([block.abs().max().clamp(min=1e-12) / 448 for block in blocks]))
        values.append(
            torch.cat([b / scale for b, scale in zip(blocks, scales[-1], strict=True)], 1)
        )
    return torch.cat(values).clamp(-448, 448).to(torch.float8_e4m3fn), torch.stack(scales)


def main() -> None:
    torch.manual_seed(1)
    codes = torch.tensor([0, 1, 2, 127, 128, 1023, 1024, 15360, 15361, 31742, 31743]).short()
    awkward = torch.cat(
        [
            around_ties(torch.arange(256).byte().view(torch.float8_e4m3fn).float()),
            around_ties(codes.view(torch.float16)),
            around_ties(codes.view(torch.bfloat16)),
            torch.tensor([-0.0, 464, 65519.9, 65520, 3.4e38, torch.inf, -torch.inf, torch.nan]),
            torch.randint(-(2**31), 2**31, (500,)).int().view(torch.float32),
        ]
    )
    matrix = torch.randn(10, 40) * torch.logspace(-6, 3, 40)
    matrix[:4, :16] = 0
    vectors = {}
    for name, dtype in TYPES.items():
        source = awkward.to(dtype)
        for other, other_dtype in TYPES.items():
            vectors[f"{name} as {other}"] = source.to(other_dtype).clone()
        vectors[f"{name} as F8_E4M3"] = source.clamp(-448, 448).to(torch.float8_e4m3fn)
        vectors[f"{name} matrix"] = matrix.to(dtype).clone()
        vectors[f"{name} quantised"], vectors[f"{name} scales"] = quantise(matrix.to(dtype))
    path = Path(__file__).with_name("pytorch.safetensors")
    save_file(vectors, path, {"torch": torch.__version__})


if __name__ == "__main__":
    main()
