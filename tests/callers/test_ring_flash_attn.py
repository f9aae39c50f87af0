"""ring-flash-attn on two ranks, against one call of Fovea. Run as a script, this file starts the ranks."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

import fovea.compat
from bench import float64

RANKS, LENGTHS = 2, (24, 40)
BOUND = 2 * float64.GRADIENT_BOUNDS[torch.bfloat16]  # both sides round


def in_order(tokens, rank):
    return tokens.chunk(RANKS)[rank]


def zigzag(tokens, rank):
    pieces = tokens.chunk(2 * RANKS)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


def striped(tokens, rank):
    return tokens[rank::RANKS]


def check(attend, mine, **sequences):
    """`attend` gets the tokens `mine` of q, k and v, [tokens, heads, dim]."""
    torch.manual_seed(0)
    q, k, v, d_out = (torch.randn(sum(LENGTHS), heads, 64).bfloat16() for heads in (4, 2, 2, 4))
    whole, parts = ([x[tokens].requires_grad_() for x in (q, k, v)] for tokens in (slice(None), mine))
    expected, out = fovea.attention(*whole, causal=True, **sequences), attend(*parts)
    results = out, *torch.autograd.grad(out, parts, d_out[mine])
    for result, wanted in zip(results, (expected, *torch.autograd.grad(expected, whole, d_out)), strict=True):
        assert (result.double() - wanted[mine]).norm() <= BOUND * wanted[mine].double().norm()


def check_dense(function, share, rank):
    tokens, ends = torch.arange(sum(LENGTHS)), torch.tensor([0, sum(LENGTHS)], dtype=torch.int32)

    def attend(q, k, v):
        return function(q[None], k[None], v[None], causal=True)[0]

    check(attend, share(tokens, rank), q_offsets=ends, kv_offsets=ends)


def check_packed(function, share, rank):
    mine = torch.cat([share(tokens, rank) for tokens in torch.arange(sum(LENGTHS)).split(LENGTHS)])
    offsets = torch.tensor([0, *LENGTHS]).cumsum(0).int()

    def attend(q, k, v):
        return function(q, k, v, offsets // RANKS, max(LENGTHS) // RANKS, causal=True)

    check(attend, mine, q_offsets=offsets, kv_offsets=offsets)


def run_rank(rank, store):
    import ring_flash_attn as ring

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    check_dense(ring.ring_flash_attn_func, in_order, rank)
    check_dense(ring.zigzag_ring_flash_attn_func, zigzag, rank)
    check_dense(ring.stripe_flash_attn_func, striped, rank)
    check_packed(ring.ring_flash_attn_varlen_func, in_order, rank)
    check_packed(ring.zigzag_ring_flash_attn_varlen_func, zigzag, rank)
    dist.destroy_process_group()


def test_each_kind_of_ring(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, __file__, tmp_path / "store"], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    fovea.compat.install()
    from transformers import modeling_flash_attention_utils

    # ring-flash-attn 0.1.8 imports this name, which Transformers has since removed.
    modeling_flash_attention_utils.is_flash_attn_greater_or_equal_2_10 = lambda: True
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, start_method="fork")
