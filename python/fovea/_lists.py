"""Key lists from the other ways of saying which blocks are visible. Nothing here waits for a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fovea._arrays import contiguous, library_of
from fovea._masks import pack_mask, require_booleans
from fovea._options import AttentionOptions
from fovea._types import Array

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn.attention.flex_attention import BlockMask

# A mask_mod is evaluated on about this many pairs at a time, so only its bits take memory for every pair.
_PAIRS_AT_A_TIME = 1 << 26


def lists_from_blocks(visible: Array, query_block: int, key_block: int) -> AttentionOptions:
    """The options of attention() that visit only some blocks: pass them with `**`.

    Args:
        visible: bool [batch, heads, query blocks, key blocks], where true is visible. It may have one
            entry for the batch, and one or kv_heads for the heads, or leave out those axes.
        query_block: The queries of a block.
        key_block: Its keys.
    """
    library = library_of(visible, "visible")
    require_booleans(library, visible, "visible", "[batch, heads, query blocks, key blocks]", range(2, 5))
    flags = library.convert(visible, visible, "int32")[(None,) * (4 - visible.ndim)].swapaxes(1, 2)
    # The visible blocks sort first, in their own order. No two ranks are equal, so any sort will do.
    ranks = library.xp.ones_like(flags).cumsum(-1) - flags * flags.shape[-1]
    return {
        "key_lists": contiguous(library.convert(visible, library.xp.argsort(ranks, -1), "int32")),
        "key_counts": library.convert(visible, flags.sum(-1), "int32"),
        "query_block": query_block,
        "key_block": key_block,
    }


def lists_from_block_mask(block_mask: BlockMask, *, batch: int, heads: int) -> AttentionOptions:
    """The options of attention() that say what a BlockMask of PyTorch's FlexAttention does.

    A mask_mod is evaluated once, into `mask_bits`: a bit for each query and key, and for each sequence and
    head if they differ. It may use their numbers even where the blocks do not, so this needs to know them.

    Args:
        block_mask: For as many queries and keys as the call has.
        batch: The call's sequences.
        heads: Its query heads.
    """
    from torch.nn.attention.flex_attention import noop_mask

    (query_block, key_block), keys = block_mask.BLOCK_SIZE, block_mask.seq_lengths[1]
    columns = (keys + key_block - 1) // key_block
    visible, full = _block_map(block_mask.kv_indices, block_mask.kv_num_blocks, columns), None
    if block_mask.full_kv_indices is not None:
        full = _block_map(block_mask.full_kv_indices, block_mask.full_kv_num_blocks, columns)
        visible = visible | full
    options = lists_from_blocks(visible, query_block, key_block)
    if block_mask.mask_mod is not noop_mask:
        options["mask_bits"] = _evaluate_mask_mod(block_mask, full, batch, heads)
    return options


def _block_map(indices: Tensor, counts: Any, columns: int) -> Tensor:
    import torch

    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    spare = columns  # a column that takes the unused entries
    marked = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    return marked.scatter_(-1, indices.where(is_used, spare).clamp(max=spare).long(), True)[..., :columns]


def _evaluate_mask_mod(block_mask: BlockMask, full: Tensor | None, batch: int, heads: int) -> Tensor:
    """As in FlexAttention's kernels, the blocks that are marked `full` are visible whatever it says."""
    import torch
    from torch.nn.attention.flex_attention import create_mask

    (queries, keys), (query_block, key_block) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    device: Any = block_mask.kv_indices.device

    def rows(first: int, count: int) -> Tensor:
        def shifted(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return block_mask.mask_mod(b, h, i + first, j)

        mask = create_mask(shifted, batch, heads, count, keys, device)
        # A mask_mod that ignores the sequence or the head has one answer, expanded along that axis.
        mask = mask[: None if mask.stride(0) else 1, : None if mask.stride(1) else 1]
        if full is None:
            return mask
        i, j = torch.arange(first, first + count, device=device), torch.arange(keys, device=device)
        return mask | full[..., i[:, None] // query_block, j // key_block]

    step = max(1, _PAIRS_AT_A_TIME // max(1, rows(0, 1).numel()))
    parts = [pack_mask(rows(first, min(step, queries - first))) for first in range(0, queries, step)]
    return torch.cat(parts, 2)
