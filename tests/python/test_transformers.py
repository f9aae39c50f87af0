"""fovea.transformers against Transformers' own attention, on small random models and a pretrained one."""

import copy

import pytest
import torch
from packaging.version import Version
from torch._subclasses import FakeTensorMode

transformers = pytest.importorskip("transformers")

import fovea.transformers  # noqa: E402
from examples import finetune, real_model  # noqa: E402
from fovea.transformers._lazy_mask import lazy_mask  # noqa: E402

TOKENS, WINDOW = 24, 7
# Weights large enough that attention is far from uniform, and that the softcap and the sinks matter.
SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
CONFIGS = {
    "llama": GROUPED,
    "gemma2": GROUPED
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gpt_oss": GROUPED | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": {},
}
DECODERS = ["llama", "gemma2", "gpt_oss"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def small_model(kind, device, experts="eager", **settings):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **CONFIGS[kind], **settings)
    family = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModel
    return (
        family.from_config(config, attn_implementation="fovea", experts_implementation=experts)
        .to(device)
        .eval()
    )


def tokens(device, batch=3):
    return torch.randint(1, SMALL["vocab_size"], (batch, TOKENS)).to(device)


def padding(kind, device):
    mask = torch.ones(3, TOKENS, dtype=torch.long, device=device)
    mask[1, {"none": slice(0), "left": slice(9), "right": slice(13, None), "gap": slice(5, 11)}[kind]] = 0
    return mask


def both(model, run, baseline="eager"):
    results = []
    for implementation in ("fovea", baseline):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        results.append(run())
    return results


def record_masks(model):
    """A list that gains the mask of each call to the first layer."""
    masks = []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    return masks


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padded", ["none", "left", "right", "gap"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_forward_matches_eager(kind, padded, device):
    model, ids, mask = small_model(kind, device), tokens(device), padding(padded, device)
    assert_close(*both(model, lambda: model(ids, attention_mask=mask)[0][mask.bool()]))


@pytest.mark.parametrize("kind", CONFIGS)
def test_bf16_is_about_as_close_to_fp32_as_eager_is(kind, device):
    model, ids, mask = small_model(kind, device), tokens(device), padding("left", device)
    run = lambda: model(ids, attention_mask=mask)[0][mask.bool()].float()  # noqa: E731
    _, exact = both(model.bfloat16().float(), run)
    ours, theirs = both(model.bfloat16(), run)
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("cache", "padded"), [(c, p) for c in ("dynamic", "static") for p in ("none", "left")]
)
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_matches_eager(kind, cache, padded, device):
    model, ids, mask = small_model(kind, device), tokens(device), padding(padded, device)
    options = {
        "cache_implementation": cache,
        "disable_compile": True,
        "max_new_tokens": 4,
        "do_sample": False,
    }
    options |= {"output_logits": True, "return_dict_in_generate": True}
    assert_close(*both(model, lambda: model.generate(ids, attention_mask=mask, **options).logits))


@pytest.mark.parametrize("marked_by", ["positions", "offsets"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_packed_documents_do_not_see_each_other(kind, marked_by, device):
    model, ids, lengths = small_model(kind, device), tokens(device, batch=1), [9, 1, 14]
    options = {"position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None]}
    if marked_by == "positions":
        options["use_cache"] = False  # with a cache, Transformers does not look for restarts
    else:
        offsets = torch.tensor([0, 9, 10, 24], dtype=torch.int32, device=device)
        options |= {"use_cache": True, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    packed = model(ids, **options).logits
    model.set_attn_implementation("eager")
    assert_close(packed, torch.cat([model(part).logits for part in ids.split(lengths, dim=1)], dim=1))


def gradients(model, ids, used=None, **inputs):
    """Of every module's weights, from the same random numbers each time."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.enable_grad():
        logits = model(ids, use_cache=False, **inputs).logits
        (logits if used is None else logits[used]).logsumexp(-1).sum().backward()
    # A bias goes with its matrix. Alone it may be a single sum that cancels, as for a router of two experts.
    owned = {name: list(module.parameters(recurse=False)) for name, module in model.named_modules()}
    return {
        name: torch.cat([x.grad.flatten() for x in weights]) for name, weights in owned.items() if weights
    }


def assert_gradients_close(ours, theirs):
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("batch", ["none", "left", "right", "gap", "packed"])
@pytest.mark.parametrize("kind", DECODERS)
def test_gradients_match_eager(kind, batch, device):
    model, ids = small_model(kind, device).train(), tokens(device)
    if batch == "packed":
        inputs = {"position_ids": torch.cat([torch.arange(n) for n in (9, 1, 14)]).expand(3, -1).to(device)}
    else:
        mask = padding(batch, device)
        inputs = {"attention_mask": mask, "used": mask.bool()}
    assert_gradients_close(*both(model, lambda: gradients(model, ids, **inputs)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_acts_in_training_and_survives_checkpointing(reentrant, device):
    model, ids, mask = (
        small_model("llama", device, attention_dropout=0.3),
        tokens(device),
        padding("right", device),
    )
    run = lambda: gradients(model, ids, attention_mask=mask)  # noqa: E731
    without, eager = both(model, run)
    assert_gradients_close(without, eager)
    model.train().set_attn_implementation("fovea")
    dropped = run()
    assert not torch.allclose(dropped["lm_head"], without["lm_head"], atol=0.01)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    masks = record_masks(model)
    assert_gradients_close(run(), dropped)
    assert masks[0].dense is None


@pytest.mark.compiler
def test_a_compiled_model_trains_under_checkpointing(monkeypatch):
    # The `kernels` package wraps each layer in code with a side effect.
    monkeypatch.setattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)
    model, ids = small_model("llama", "cpu", attention_dropout=0.3).train(), tokens("cpu")
    expected = gradients(model, ids)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.compile(fullgraph=True, backend="aot_eager")
    assert_gradients_close(gradients(model, ids), expected)


def test_a_callers_own_mask(device):
    model, ids = small_model("llama", device), tokens(device)
    bias = torch.randn(3, 1, TOKENS, TOKENS).to(device)
    bias[bias < -0.5] = torch.finfo(bias.dtype).min
    assert_close(*both(model, lambda: model(ids, attention_mask=bias).logits))


def test_position_bias_adds_to_a_mask():
    q, k, v = torch.randn(3, 1, 2, 5, 16)
    mask, bias = torch.randn(1, 1, 5, 5), torch.randn(1, 2, 5, 5)
    out, _ = fovea.transformers.attend(torch.nn.Module(), q, k, v, mask, position_bias=bias)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, mask + bias))


@pytest.mark.compiler
def test_a_compiled_model_is_one_graph():
    model, ids, mask = small_model("gemma2", "cpu"), tokens("cpu"), padding("left", "cpu")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(*(m(ids, attention_mask=mask, use_cache=False).logits for m in (compiled, model)))


@pytest.mark.compiler
@pytest.mark.parametrize("padded", ["none", "left"])
def test_compiled_layers_take_a_mask_that_was_made_outside(padded):
    model, ids, mask = small_model("llama", "cpu"), tokens("cpu"), padding(padded, "cpu")
    expected = model(ids, attention_mask=mask, use_cache=False).logits
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    masks = record_masks(model)
    assert_close(model(ids, attention_mask=mask, use_cache=False).logits, expected)
    assert masks[0].dense is None


@pytest.mark.compiler
def test_an_exported_model():
    model, ids = small_model("llama", "cpu"), tokens("cpu")
    options = {"attention_mask": padding("left", "cpu"), "use_cache": False}
    exported = torch.export.export(model, (ids,), options, strict=False).module()
    assert_close(exported(ids, **options).logits[:, 9:], model(ids, **options).logits[:, 9:])


def test_a_padded_batch_under_vmap_and_with_fake_tensors():
    model, ids, mask = small_model("llama", "cpu"), tokens("cpu"), padding("right", "cpu")
    expected = model(ids, attention_mask=mask).logits
    assert_close(torch.vmap(lambda *x: model(*x).logits[0])(ids[:, None], mask[:, None]), expected)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(ids, attention_mask=mask).logits.shape == expected.shape


def lazy_and_eager_masks(padded):
    model, mask = small_model("llama", "cpu"), padding(padded, "cpu")
    masks = record_masks(model)
    both(model, lambda: model(tokens("cpu"), attention_mask=mask))
    return masks


@pytest.mark.parametrize("padded", ["none", "left", "gap"])
def test_the_mask_is_eagers_but_built_only_on_demand(padded):
    lazy, eager = lazy_and_eager_masks(padded)
    assert (lazy.shape, lazy.dtype, lazy.size(-1)) == (eager.shape, eager.dtype, TOKENS)
    narrow = lazy.to("cpu").contiguous().detach().to(torch.bfloat16)
    assert lazy.dense is None
    assert narrow.dense is None
    assert torch.equal(narrow == 0, eager == 0)
    assert torch.equal(torch.cat([lazy, 1 + lazy[:1]]), torch.cat([eager, 1 + eager[:1]]))
    assert torch.equal(copy.deepcopy(lazy), eager)


def test_a_write_to_the_mask_is_seen():
    (lazy, eager), (q, k, v) = lazy_and_eager_masks("none"), torch.randn(3, 3, 2, TOKENS, 16)
    lazy[:, :, :9][..., :9] = eager[:, :, :9, :9] = 0
    out, _ = fovea.transformers.attend(torch.nn.Module(), q, k, v, lazy)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, eager))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_layer_that_is_wrong_about_being_causal(kind):
    model, ids = small_model(kind, "cpu"), tokens("cpu")
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.is_causal = not module.is_causal
    assert_close(*both(model, lambda: model(ids)[0]))


def test_without_a_mask_the_window_is_applied():
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    out, _ = fovea.transformers.attend(torch.nn.Module(), q, k, v, None, is_causal=True, sliding_window=3)
    visible = torch.ones(9, 9).tril().triu(-2).bool()
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, visible))


def test_listed_keys_narrow_the_mask():
    q, k, v = torch.randn(3, 1, 2, 3, 16)
    indices = torch.tensor([[[0, 2], [1, -1], [2, 0]]])
    out, _ = fovea.transformers.attend(torch.nn.Module(), q, k, v, None, is_causal=True, indices=indices)
    visible = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 1]]).bool()
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, visible))


@pytest.mark.parametrize(
    ("queries", "trains", "form"), [(1, False, "key_lists"), (1, True, "mask"), (30, False, "mask")]
)
def test_chosen_keys_go_as_lists_where_that_reads_less(queries, trains, form, monkeypatch):
    """A key that is chosen twice counts once, and the layer's additive mask is never built."""
    q, (k, v) = torch.randn(2, 2, queries, 16, requires_grad=trains), torch.randn(2, 2, 2, 30, 16)
    indices = torch.randint(-1, 6, (2, queries, 9))
    mask = lazy_mask(indices, False, (2, 1, queries, 30), q.dtype, q.device)
    calls, attention = [], fovea.attention
    monkeypatch.setattr(
        fovea, "attention", lambda *x, **options: calls.append(options) or attention(*x, **options)
    )
    with torch.enable_grad():
        out, _ = fovea.transformers.attend(torch.nn.Module(), q, k, v, mask, indices=indices)
    assert calls[0].keys() == {"scale", form}
    assert mask.dense is None
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, mask.build()))


def test_a_model_that_cannot_use_fovea_says_so():
    config = transformers.BloomConfig(vocab_size=9, hidden_size=8, n_layer=1, n_head=1)
    with pytest.warns(UserWarning, match="bloom compute attention themselves"):
        transformers.AutoModel.from_config(config, attn_implementation="fovea")


def test_a_models_inputs_pass_through_and_other_keywords_do_not():
    model, ids = small_model("llama", "cpu"), tokens("cpu")
    small_model("bert", "cpu")  # whose `forward` has an encoder_attention_mask
    harmless = {"token_type_ids": ids, "num_items_in_batch": 5, "encoder_attention_mask": ids, "novel": None}
    assert torch.equal(model(ids, **harmless).logits, model(ids).logits)
    with pytest.raises(fovea.UnsupportedError, match="LlamaAttention passes `novel`"):
        model(ids, novel=0)


def test_the_mask_takes_its_cheapest_form(monkeypatch):
    def make(*padding):
        mask = torch.tensor([padding], dtype=torch.bool)
        return fovea.transformers.make_mask(
            batch_size=1, q_length=3, kv_length=4, q_offset=1, attention_mask=mask
        )

    monkeypatch.setattr("fovea.transformers._masks._ENTRIES_AT_A_TIME", 8)
    assert make(1, 1, 1, 1) is None
    assert make(0, 0, 1, 1).tolist() == [[[[0, 0], [2, 3], [2, 4]]]]
    assert make(1, 1, 0, 1).tolist() == [[[[1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 0, 1]]]]


@pytest.mark.parametrize(
    "option",
    [
        {"output_attentions": True},
        {"cu_seq_lens_q": torch.tensor([0, 3, 6])},
        {"block_indices": torch.zeros(1)},
    ],
)
def test_what_is_missing_is_refused_by_name(option):
    with pytest.raises(fovea.UnsupportedError, match=next(iter(option))):
        fovea.transformers.attend(torch.nn.Module(), *torch.randn(3, 2, 1, 3, 16), None, **option)


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="needs the batching of Transformers 5.27"
)
@pytest.mark.parametrize("kind", DECODERS)
def test_continuous_batching_matches_eager(kind, device, monkeypatch):
    """Prompts are cut into chunks, share a prefix, and join requests that are decoding."""
    # On a GPU the steps are CUDA graphs, which cannot capture eager experts.
    model, ids = small_model(kind, device, experts="batched_mm"), tokens("cpu").tolist()
    prompts = [ids[0], ids[1][:3], ids[0][:17] + ids[2], ids[2][:9]]
    settings = transformers.GenerationConfig(max_new_tokens=9, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        page_size=4, num_blocks=128, max_batch_tokens=16, max_requests_per_batch=3
    )
    calls, attention = [], fovea.attention
    monkeypatch.setattr(fovea, "attention", lambda *x, **y: calls.append(y) or attention(*x, **y))
    results = model.generate_batch(prompts, settings, batching, progress_bar=False)
    # Transformers has pages only for models without a sliding window.
    assert {"page_table" in options for options in calls} == {False, kind == "llama"}

    model.set_attn_implementation("eager")
    assert len(results) == len(prompts)
    for result in results.values():
        whole = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        assert len(result.generated_tokens) == 9
        assert model(whole).logits[0, -10:-1].argmax(-1).tolist() == result.generated_tokens


@pytest.fixture(scope="module")
def pretrained():
    """The folder of a model that is cached or can be downloaded."""
    from huggingface_hub import snapshot_download

    for name in real_model.MODELS:
        try:
            return snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
        except OSError:
            continue
    pytest.skip("offline, and no pretrained model is cached")


def test_pretrained_generation_matches_sdpa(pretrained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "Once upon a time, in a village at the foot of a mountain, there"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    assert not batch["attention_mask"][0, 0]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained, dtype=torch.float32, attn_implementation="fovea"
    )
    ours, theirs = both(model, lambda: model.generate(**batch, max_new_tokens=12, do_sample=False), "sdpa")
    assert ours.tolist() == theirs.tolist()


def test_finetuning_example(pretrained, device, tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    tokenizer.save_pretrained(tmp_path)
    transformers.LlamaConfig(**SMALL | GROUPED | {"vocab_size": len(tokenizer)}).save_pretrained(tmp_path)
    options = ["--random-weights", "--steps=3", "--tokens=20", "--learning-rate=1e-3"]
    with torch.enable_grad():
        assert finetune.main([f"--model={tmp_path}", f"--device={device}", *options]) == 0
    assert "the losses differ by" in capsys.readouterr().out


def test_real_model_example(pretrained, device, tmp_path, capsys):
    saved = tmp_path / "capture.pt"
    assert real_model.main([f"--model={pretrained}", "--tokens=200", f"--save={saved}"]) == 0
    assert real_model.main([f"--load={saved}", f"--device={device}", "--eight-bit"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("200 tokens") == 2
    assert "refused" not in printed
