"""The back ends in vLLM's engine, against Transformers' eager attention."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import AttentionConfig
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from fovea.vllm import _backend, _latent

NEW_TOKENS, PAGE = 10, 16
FIELDS = ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping")


def record_steps(builder, steps):
    """Makes the class of builders append each step's metadata to `steps`."""
    build = builder.build

    def noting(self, common_prefix_len, common_attn_metadata, **options):
        steps.append({name: getattr(common_attn_metadata, name).tolist() for name in FIELDS})
        return build(self, common_prefix_len, common_attn_metadata, **options)

    return mock.patch.object(builder, "build", noting)


def check_generation(model, prompts, **changes):
    """Returns the steps. They are so short that prompts are cut into chunks, which share them."""
    options = {
        "attention_backend": "FOVEA",
        "dtype": "float32",
        "kv_cache_dtype": "auto",
        "skip_tokenizer_init": True,
        "max_model_len": 128,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 24,
        "block_size": PAGE,
        "kv_cache_memory_bytes": 64 << 20,
        "enable_prefix_caching": True,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    } | changes
    load_general_plugins()
    engine, steps = LLM(str(model), **options), []
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    with record_steps(_backend.Builder, steps), record_steps(_latent.Builder, steps):
        results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
    assert steps
    if options["enable_prefix_caching"]:
        queries = (torch.tensor(step["query_start_loc"]).diff() for step in steps)
        assert any(min(counts) == 1 < max(counts) for counts in queries)
        assert any(result.num_cached_tokens for result in results)

    eager = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    for prompt, result in zip(prompts, results, strict=True):
        generated = list(result.outputs[0].token_ids)
        logits = eager(torch.tensor([prompt + generated])).logits[0, -NEW_TOKENS - 1 : -1]
        # Rounding a cache may turn a near tie. A wrong token would be several deviations behind.
        behind = logits.amax(-1) - logits[range(NEW_TOKENS), generated]
        assert (behind <= (0 if options["kv_cache_dtype"] == "auto" else 0.5) * logits.std(-1)).all()
    return steps


def random_prompts():
    short, long = (torch.randint(128, (count,)).tolist() for count in (4, 45))
    return [short, long, long[:35] + short]


def test_a_pretrained_model():
    """Its steps are those that tests/python/test_vllm_steps.py replays. Delete their file to record anew."""
    model, shared = "HuggingFaceTB/SmolLM2-135M-Instruct", "Answer the question in a few words. " * 3
    texts = ["Water boils at", shared + "The largest planet is", shared + "The author of Hamlet is"]
    steps = check_generation(model, transformers.AutoTokenizer.from_pretrained(model)(texts).input_ids)
    recording = Path(__file__).with_name("steps.json")
    if not recording.exists():
        recording.write_text("[\n" + ",\n".join(map(json.dumps, steps)) + "\n]\n")
    assert steps == json.loads(recording.read_text())


@pytest.mark.parametrize("cache", ["auto", "fp8", "int8_per_token_head", "fp8_per_token_head"])
def test_a_model_with_a_window_and_a_softcap(cache, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 16}
    config = transformers.Gemma2Config(
        **sizes, **heads, sliding_window=20, attn_logit_softcapping=1.0, initializer_range=0.3
    )
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path)
    check_generation(tmp_path, random_prompts(), kv_cache_dtype=cache)


def test_a_model_with_alibi(tmp_path):
    torch.manual_seed(0)
    config = transformers.BloomConfig(vocab_size=128, hidden_size=96, n_head=6, initializer_range=0.3)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    check_generation(tmp_path, random_prompts())


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_latent_attention(cache, tmp_path):
    """On the CPU vLLM cannot expand an FP8 latent from the cache, so there each prompt is one chunk."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 512}
    config = transformers.DeepseekV3Config(**sizes, **heads, first_k_dense_replace=2, initializer_range=0.1)
    transformers.DeepseekV3ForCausalLM(config).save_pretrained(tmp_path)
    whole = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 128}
    options = {"attention_backend": "FOVEA_MLA", "kv_cache_dtype": cache} | (whole if cache == "fp8" else {})
    check_generation(tmp_path, random_prompts(), **options)


def test_the_command_line_knows_the_back_ends():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    line = "--attention-backend FOVEA_MLA --attention-config.mla_prefill_backend FOVEA"
    options = parser.parse_args(line.split())
    assert AttentionConfig(backend=options.attention_backend).backend.get_class() is _latent.Backend
    assert options.attention_config.mla_prefill_backend.get_class() is _latent.Prefill


def test_what_it_does_not_serve_is_declined_with_a_reason():
    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": PAGE}
    usual |= dict.fromkeys(["use_mla", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    usual |= {"has_sink": True, "has_sliding_window": True, "device_capability": None, "attn_type": "decoder"}
    assert _backend.Backend.validate_configuration(**usual) == []
    others = {"use_mla": True, "use_mm_prefix": True, "attn_type": "encoder", "kv_cache_dtype": "nvfp4"}
    for name, value in others.items():
        assert len(_backend.Backend.validate_configuration(**usual | {name: value})) == 1
    latent = usual | {"head_size": 576, "use_mla": True, "has_sink": False, "has_sliding_window": False}
    assert _latent.Backend.validate_configuration(**latent) == []
    for name in ("use_sparse", "has_sink", "has_sliding_window", "use_dcp", "use_pcp"):
        assert len(_latent.Backend.validate_configuration(**latent | {name: True})) == 1
