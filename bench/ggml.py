"""Rows of ggml's q8_0 and q4_0, as bytes: blocks of an fp16 scale and 32 integers."""

import torch

BLOCK = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
INTEGER_SPREAD = {"q8_0": 74, "q4_0": 4.6}  # the standard deviation of random codes


def random_blocks(name: str, count: int, generator: torch.Generator) -> torch.Tensor:
    """uint8 [count, bytes], whose values have a spread of about 1."""
    shape, device = (count, BLOCK_BYTES[name]), generator.device
    blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=device)
    scales = torch.rand(count, generator=generator, device=device) + 0.5
    blocks.view(torch.float16)[:, 0] = scales / INTEGER_SPREAD[name]
    return blocks


def decode(name: str, rows: torch.Tensor) -> torch.Tensor:
    blocks = rows.unflatten(-1, (-1, BLOCK_BYTES[name]))
    scales, codes = blocks.view(torch.float16)[..., :1], blocks[..., 2:]
    integers = codes.view(torch.int8) if name == "q8_0" else torch.cat([codes & 15, codes >> 4], -1) - 8.0
    return torch.flatten(scales.float() * integers, -2)
