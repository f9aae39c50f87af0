"""A platform on which vLLM's published wheel, which is built for CUDA, runs without a GPU.

vLLM's CPU platform ignores other back ends than its own, and calls compiled helpers that the wheel lacks.
This one takes the chosen back end, and has those helpers in Python, for greedy decoding without drafts.

In them, `slots` gives each request's place in the engine's tables, and `offsets` its tokens in the step.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

HELPERS = {"init_cpu_memory_env": lambda nodes: None}


def helper(function):
    HELPERS[function.__name__ + "_cpu"] = function
    return function


def requests(slots, offsets):
    """Each request's index in the step, its slot, and its tokens as a range."""
    bounds = offsets.tolist()
    return [(i, slot, range(*bounds[i : i + 2])) for i, slot in enumerate(slots.tolist()) if slot >= 0]


@helper
def gather_block_table(tables, step_table, slots, page_counts, *_):
    for i, slot in enumerate(slots.tolist()):
        step_table[i, : page_counts[slot]] = tables[slot, : page_counts[slot]]


@helper
def compute_slot_mapping(tables, destinations, slots, offsets, positions, page_size, is_enabled, nowhere):
    destinations.fill_(nowhere)
    for _, slot, tokens in requests(slots, offsets) if is_enabled else ():
        pages, rows = positions[tokens] // page_size, positions[tokens] % page_size
        destinations[tokens] = tables[slot, pages] * page_size + rows


@helper
def prepare_prefill_inputs(input_ids, _, slots, offsets, all_ids, prompt_lengths, computed):
    for _, slot, tokens in requests(slots, offsets):
        if computed[slot] < prompt_lengths[slot]:
            input_ids[tokens] = all_ids[slot, computed[slot] :][: len(tokens)]


@helper
def prepare_pos_seq_lens(slots, offsets, computed, positions, lengths):
    lengths.zero_()
    for i, slot, tokens in requests(slots, offsets):
        lengths[i] = computed[slot] + len(tokens)
        positions[tokens] = torch.arange(computed[slot], lengths[i])


@helper
def combine_sampled_and_draft_tokens(input_ids, slots, last_sampled, offsets, lengths, prompt_lengths, *_):
    for i, slot, tokens in requests(slots, offsets):
        if lengths[i] > prompt_lengths[slot]:
            input_ids[tokens[-1]] = last_sampled[slot].item()
    return offsets[1 : len(slots) + 1].long() - 1  # the tokens whose logits are wanted


@helper
def post_update(slots, computed, last_sampled, _, sampled, counts, rejected, offsets, all_ids, totals):
    for i, slot, tokens in requests(slots, offsets):
        computed[slot] += len(tokens) - rejected[i]
        if counts[i]:
            last_sampled[slot] = all_ids[slot, totals[slot]] = sampled[i, 0].item()
            totals[slot] += 1


@helper
def gumbel_sample(logits, *_):
    return logits.argmax(-1)


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # whose model runner needs no Triton

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Asks the back end whether it serves the layer, as the CUDA platform does."""
        layer = attn_selector_config._asdict()
        assert selected_backend.get_class().validate_configuration(device_capability=None, **layer) == []
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        return MLAPrefillBackendEnum["FOVEA"].get_class()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keeps chunks and prefix caching, which vLLM's own latent attention lacks on the CPU."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        asked = (
            scheduler.enable_chunked_prefill,
            scheduler.max_num_batched_tokens,
            cache.enable_prefix_caching,
        )
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = (
            asked
        )

    @classmethod
    def import_kernels(cls):
        for name, function in HELPERS.items():
            setattr(torch.ops._C, name, function)
