"""Scaled caches as bytes: random rows in each format, and their values."""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
ROTARY = 64  # the last channels of FlashMLA's record, which stay in bf16
# The bits of each kind of element, and the standard deviation of random ones.
ELEMENTS = {"int8": (8, 74), "e4m3": (8, 1), "int4": (4, 4.6), "folded int4": (4, 4.6), "e2m1": (4, 2.9)}


class Format(NamedTuple):
    element: str
    scale: torch.dtype
    group: int  # channels that share a scale; 0 for the whole row
    place: str  # of the scales: "before" each group, "behind" the row's elements, or "apart"


FORMATS = {
    "q8_0": Format("int8", torch.float16, 32, "before"),
    "q4_0": Format("folded int4", torch.float16, 32, "before"),
    "int8_token": Format("int8", torch.float32, 0, "behind"),
    "e4m3_token": Format("e4m3", torch.float32, 0, "behind"),
    "int4_token": Format("int4", torch.float32, 0, "behind"),
    "nvfp4": Format("e2m1", E4M3, 16, "apart"),
    "flash_mla": Format("e4m3", torch.float32, 128, "behind"),
}


def _sizes(name: str, dim: int) -> tuple[int, int, int]:
    """The bytes that a row of `dim` channels spends on elements, on scales and on rotary channels."""
    element, scale, group, _ = FORMATS[name]
    rotary = ROTARY if name == "flash_mla" else 0
    groups = (dim - rotary) // group if group else 1
    return (dim - rotary) * ELEMENTS[element][0] // 8, groups * scale.itemsize, 2 * rotary


def row_bytes(name: str, dim: int) -> int:
    """With the scales, wherever they are."""
    return sum(_sizes(name, dim))


def random_rows(name: str, count: int, dim: int, generator: torch.Generator) -> Tensor:
    """uint8 [count, row_bytes], whose values have a spread of about 1. Scales that are apart come last."""
    (element, scale, _, place), device = FORMATS[name], generator.device
    size, scale_bytes, rotary_bytes = _sizes(name, dim)

    def normal(columns: int) -> Tensor:
        return torch.randn(count, columns, generator=generator, dtype=torch.bfloat16, device=device)

    if element == "e4m3":
        codes = normal(size).to(E4M3).view(torch.uint8)
    else:
        codes = torch.randint(256, (count, size), generator=generator, dtype=torch.uint8, device=device)
    groups = scale_bytes // scale.itemsize
    factors = torch.rand(count, groups, generator=generator, device=device) + 0.5
    scales = (factors / ELEMENTS[element][1]).to(scale).view(torch.uint8)
    if place == "before":
        return torch.cat([part.view(count, groups, -1) for part in (scales, codes)], -1).flatten(1)
    rotary = [normal(ROTARY).view(torch.uint8)] if rotary_bytes else []
    return torch.cat([codes, scales, *rotary], -1)


def _values(element: str, codes: Tensor) -> Tensor:
    if element in ("int8", "e4m3"):
        return codes.view(torch.int8 if element == "int8" else E4M3).float()
    if element == "folded int4":
        return torch.cat([codes & 15, codes >> 4], -1) - 8.0
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    return torch.tensor(E2M1, device=codes.device)[nibbles] if element == "e2m1" else (nibbles + 8.0) % 16 - 8


def decode(name: str, rows: Tensor, dim: int) -> Tensor:
    """The values of `random_rows`."""
    element, scale, _, place = FORMATS[name]
    sizes = _sizes(name, dim)
    groups = sizes[1] // scale.itemsize
    if place == "before":
        blocks = rows.unflatten(-1, (groups, -1))
        scales, codes, rotary = blocks[..., : scale.itemsize], blocks[..., scale.itemsize :], rows[..., :0]
    else:
        codes, scales, rotary = rows.split_with_sizes(sizes, -1)
        codes, scales = codes.unflatten(-1, (groups, -1)), scales.unflatten(-1, (groups, -1))
    values = (scales.contiguous().view(scale).float() * _values(element, codes)).flatten(-2)
    return torch.cat([values, rotary.view(torch.bfloat16)], -1) if sizes[2] else values


def separate(name: str, rows: Tensor, dim: int) -> tuple[Tensor, Tensor | None]:
    """The cache as Fovea takes it, and its row scales if the format keeps them apart."""
    if FORMATS[name].place != "apart":
        return rows, None
    size = _sizes(name, dim)[0]
    return rows[..., :size].contiguous(), rows[..., size:].contiguous()
