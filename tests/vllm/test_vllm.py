"""The back end in vLLM's engine, against Transformers' eager attention, and by itself, against float64."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.plugins import load_general_plugins

import fovea
from bench import float64
from fovea.vllm._backend import Backend, Layer

NEW_TOKENS, PAGE = 10, 16


def check_generation(model, prompts, monkeypatch, cache="auto"):
    """With so few tokens to a step, prompts are cut into chunks that share it with other requests."""
    steps, attention = set(), fovea.attention

    def note_step(*tensors, **options):
        steps.add(tuple(options["q_offsets"].diff().tolist()))
        return attention(*tensors, **options)

    monkeypatch.setattr(fovea, "attention", note_step)
    load_general_plugins()
    engine = LLM(
        str(model),
        attention_backend="FOVEA",
        dtype="float32",
        kv_cache_dtype=cache,
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=24,
        block_size=PAGE,
        kv_cache_memory_bytes=64 << 20,
        enable_prefix_caching=True,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
    )
    steps.clear()
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
    assert any(min(step) == 1 < max(step) for step in steps)
    assert any(result.num_cached_tokens for result in results)

    eager = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    for prompt, result in zip(prompts, results, strict=True):
        generated = list(result.outputs[0].token_ids)
        logits = eager(torch.tensor([prompt + generated])).logits[0, -NEW_TOKENS - 1 : -1]
        # Rounding a cache may turn a near tie. A wrong token would be several deviations behind.
        behind = logits.amax(-1) - logits[range(NEW_TOKENS), generated]
        assert (behind <= (0 if cache == "auto" else 0.5) * logits.std(-1)).all()


def test_a_pretrained_model(monkeypatch):
    model, shared = "HuggingFaceTB/SmolLM2-135M-Instruct", "Answer the question in a few words. " * 3
    texts = ["Water boils at", shared + "The largest planet is", shared + "The author of Hamlet is"]
    check_generation(model, transformers.AutoTokenizer.from_pretrained(model)(texts).input_ids, monkeypatch)


@pytest.mark.parametrize("cache", ["auto", "fp8", "int8_per_token_head", "fp8_per_token_head"])
def test_a_model_with_a_window_and_a_softcap(cache, tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 16}
    config = transformers.Gemma2Config(
        **sizes, **heads, sliding_window=20, attn_logit_softcapping=1.0, initializer_range=0.3
    )
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path)
    short, long = (torch.randint(128, (count,)).tolist() for count in (4, 45))
    check_generation(tmp_path, [short, long, long[:35] + short], monkeypatch, cache)


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_a_padded_step_with_sinks_alibi_and_an_fp8_cache(name, dtype):
    torch.manual_seed(0)
    tokens, slopes, sinks = 20, [0.5, 0.2, 0.1, 0.0], torch.randn(4).bfloat16()
    q, k, v = (torch.randn(tokens + 4, heads, 64).bfloat16() for heads in (4, 2, 2))
    scales = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(0.25))
    cache, pages = torch.full((4, 2, PAGE, 128), 255, dtype=torch.uint8), torch.tensor([[3, 1], [0, 0]]).int()
    position = torch.arange(tokens)
    destinations = torch.cat([pages[0, position // PAGE] * PAGE + position % PAGE, torch.tensor([-1, -1])])
    step = SimpleNamespace(causal=True, num_actual_tokens=tokens + 2, block_table_tensor=pages)
    step.query_start_loc, step.seq_lens = (
        torch.tensor([0, tokens, tokens]).int(),
        torch.tensor([tokens, 0]).int(),
    )
    step.max_query_len = step.max_seq_len = tokens

    layer = Layer(4, 64, 0.125, 2, slopes, kv_cache_dtype=name, sinks=sinks)
    layer.do_kv_cache_update(scales, k, v, cache, destinations)
    out = layer.forward(scales, q, k, v, cache, step, torch.empty_like(q))

    k, v = ((x[:tokens] / scale).to(dtype).double() * scale for x, scale in [(k, 0.5), (v, 0.25)])
    distance = position[:, None] - position
    bias = (-torch.tensor(slopes)[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
    expected, _ = float64.weigh(float64.scores(q[:tokens], k, 0.125, None, bias), v, sinks, None)
    assert float64.errors(out[:tokens].double(), expected).within(float64.BOUNDS[q.dtype])


def test_what_it_does_not_serve_is_declined_with_a_reason():
    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": PAGE}
    usual |= dict.fromkeys(["use_mla", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    usual |= {"has_sink": True, "has_sliding_window": True, "device_capability": None, "attn_type": "decoder"}
    assert Backend.validate_configuration(**usual) == []
    others = {"use_mla": True, "use_mm_prefix": True, "attn_type": "encoder", "kv_cache_dtype": "nvfp4"}
    for name, value in others.items():
        assert len(Backend.validate_configuration(**usual | {name: value})) == 1
