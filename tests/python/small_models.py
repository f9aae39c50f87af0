"""Small random models of any Transformers architecture, and inputs for them."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

BATCH, TOKENS, WINDOW, WIDTH, HEADS = 3, 20, 8, 64, 4
WORDS, SPECIAL_TOKENS = 96, 32
MOST_PARAMETERS = 30_000_000
# An architecture is built from the first of these that has it.
FAMILIES = [
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]
ARCHITECTURES = sorted({name for family in FAMILIES for name in family})

# Settings are recognised by name.
DEPTHS = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|depth)|(num_)?(en|de)coder_layers|num_layers_\w+"
HEAD_COUNTS = r"(?!mamba)(\w+_)?(attention_heads|num_heads|n_heads?)"
WIDTHS = (
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim)|d_model|n_embe?d|dim|emb_dim|embedding_(size|dim)|model_dim"
)
HEAD_SIZES = r"(?!\w*(qk|index|mamba|linear|v_head))(\w+_)?head_dim|d_kv|d_head|kv_channels"
UPPER_LIMITS = {
    r"\w*vocab_size\w*": WORDS + SPECIAL_TOKENS,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_dim|mlp_dim)\w*": WIDTH,
    r"d_ff|dff|n_inner|d_inner|projection_(dim|size)|lru_width": WIDTH,
    r"index_topk|\w*(sliding_window(_size)?|attention_chunk_size|local_attention|attention_window)": WINDOW,
    r"\w*(num|n)_(local_|routed_)?experts|index_block_size|index_kpool|mm_tokens_per_image": 4,
    r"num_experts_per_tok(en)?|\w*top_?k(_experts|_blocks)?|moe_k|\w*(key_value_heads|kv_heads)": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
    r"\w*lora_rank|hidden_size_per_layer_input|max_source_positions": 32,
    r"\w*chunk_size|\w*d_state|\w*state_size|rotary_dim": 16,
    r"\w*max_position_embeddings|n_positions": 512,
}
# Values for settings that some default configurations leave open and their models need.
IF_UNSET = {
    "vocab_size": WORDS + SPECIAL_TOKENS,
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
OVERRIDES = {
    **{name: {"rope_parameters": THREE_AXES} for name in ("glm4v_text", "glm_image_text", "hunyuan_vl_text")},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": WORDS}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {f"n_{part}_layers": 2 for part in ("input", "recurrent", "output")}
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 2 + ["full_attention", "mlp"]},
    "esmc": {"vocab_size": WORDS},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "minimax_m3_vl_text": {
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
        "layer_types": None,
        "index_n_heads": 2,
        "mlp_layer_types": None,
        "num_hidden_layers": 2,
    },
    "moonshine": {"encoder_num_key_value_heads": HEADS, "decoder_num_key_value_heads": HEADS},
    "olmo_hybrid": {"linear_num_key_heads": HEADS},
    "qwen4_exp_text": {f"indexer_{name}": 2 for name in ("n_heads", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": WINDOW},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "swin": {"depths": [2, 2], "num_heads": [2, 4], "window_size": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"num_query_groups": HEADS, "attention_hidden_size": 2 * WIDTH, "mamba_headdim": 16},
}


def shrink_number(name, value, settings, narrow):
    """With `narrow`, heads shrink too; without, they keep the size that other settings may depend on."""
    if re.fullmatch(r"\w+_token_(id|index)|pad_index", name):
        return 0 if "pad" in name else WORDS + value % SPECIAL_TOKENS
    if name == "image_size":
        patch = settings.get("patch_size")
        return 4 * patch if type(patch) is int else min(value, 64)
    if re.fullmatch(HEAD_COUNTS, name) or (
        name.endswith("value_heads") and value == settings.get("num_attention_heads")
    ):
        return HEADS
    if re.fullmatch(HEAD_SIZES, name):
        return WIDTH // HEADS if narrow else value
    for pattern, limit in UPPER_LIMITS.items():
        if re.fullmatch(pattern, name):
            return min(value, limit)
    if re.fullmatch(WIDTHS, name) and value > WIDTH:
        heads = [n for key, n in settings.items() if re.fullmatch(HEAD_COUNTS, key) and type(n) is int and n]
        return WIDTH if narrow or not heads else HEADS * (settings.get("head_dim") or value // heads[0])
    return value


def shrink_depth(settings, name):
    """Keeps the last layer, and the first of each kind."""
    depth = settings[name]
    lists = {key: value for key, value in settings.items() if type(value) is list and len(value) == depth}
    kinds = [[value[i] for key, value in lists.items() if "type" in key] for i in range(depth)]
    kept = sorted({depth - 1} | {kinds.index(kind) for kind in kinds})
    settings.update({key: [value[i] for i in kept] for key, value in lists.items()})
    settings[name] = len(kept)
    if own := settings.get("per_layer_config"):
        settings["per_layer_config"] = {kept.index(int(i)): own[i] for i in own if int(i) in kept}


def shrink(settings, narrow, shallow):
    small = {}
    for name, value in settings.items():
        if type(value) is dict:
            small[name] = shrink(value, narrow, shallow)
        elif type(name) is not str:
            small[name] = value
        elif type(value) is int:
            small[name] = shrink_number(name, value, settings, narrow)
        elif name.endswith("_token_id") and type(value) is list:
            small[name] = [shrink_number(name, each, settings, narrow) for each in value]
        elif name not in ("out_features", "out_indices", "stage_names"):  # which follow from the depth
            small[name] = IF_UNSET.get(name) if value is None else value
    for name, value in list(small.items()):
        if shallow and type(value) is int and value > 2 and re.fullmatch(DEPTHS, str(name)):
            shrink_depth(small, name)
    return small


def small_config(architecture, narrow, shallow=True):
    """The model's class and its configuration. Some name their layers by index, and cannot be `shallow`."""
    name = next(family[architecture] for family in FAMILIES if architecture in family)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    settings = shrink(model_class.config_class().to_dict(), narrow, shallow)
    config = model_class.config_class.from_dict(settings | OVERRIDES.get(architecture, {}))
    with torch.device("meta"):
        count = model_class._from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count} parameters")
    return model_class, config


def build(model_class, config, implementation):
    """The same weights for each implementation, large enough that attention is far from uniform."""
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    model = model_class._from_config(copy.deepcopy(config), dtype=torch.float32, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter += torch.randn_like(parameter) * max(WIDTH, parameter.shape[1:].numel()) ** -0.5
    # Where an input is nearly zero, the last bit of rounding would switch a ReLU's gradient on or off.
    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.forward = torch.nn.functional.silu
    return model.eval()


def make_images(config, wanted):
    """One image for each sequence: whole, or as rows of patches where the model wants their grid."""
    config = getattr(config, "vision_config", config)
    channels = getattr(config, "num_channels", 3)
    if grid := next((name for name in ("grid_thw", "image_grid_thw") if name in wanted), None):
        patches = torch.randn(
            BATCH * 16, channels * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        )
        name = "pixel_values" if "pixel_values" in wanted else "hidden_states"
        return {name: patches, grid: torch.tensor([[1, 4, 4]] * BATCH)}
    size = getattr(config, "image_size", 64)
    size = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return {"pixel_values": torch.randn(BATCH, *frames, channels, *size)}


def make_sounds(config, name):
    if name == "input_values":
        return torch.randn(BATCH, 320 * TOKENS)
    bins = getattr(config, "num_mel_bins", getattr(config, "feature_projection_input_dim", 80))
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return torch.randn(BATCH, bins, 2 * config.max_source_positions)
    return torch.randn(BATCH, 8 * TOKENS, bins)


def insert_images(model, inputs):
    """Adds an image to each sequence of a language model's inputs, after its padding."""
    wanted = inspect.signature(model.forward).parameters
    images = make_images(model.config, wanted)
    if "image_sizes" in inspect.signature(model.get_image_features).parameters:
        images["image_sizes"] = torch.tensor([images["pixel_values"].shape[-2:]] * BATCH)
    features = model.get_image_features(**images)
    features = getattr(features, "pooler_output", features)
    count = sum(each.shape[:-1].numel() for each in features) // BATCH
    for name, value in [("input_ids", model.config.image_token_id), ("attention_mask", 1)]:
        inputs[name] = torch.cat(
            [inputs[name][:, :8], torch.full((BATCH, count), value), inputs[name][:, 8:]], 1
        )
    for name in {"token_type_ids", "mm_token_type_ids"} & wanted.keys():
        inputs[name] = (inputs["input_ids"] == model.config.image_token_id).long()
    return inputs | images


def make_inputs(model, padded):
    """Keyword arguments for the model. `padded` is the slice of the second sequence that is padding."""
    wanted, main = inspect.signature(model.forward).parameters, str(model.main_input_name)
    tokens = torch.randint(3, WORDS, (BATCH, TOKENS))
    inputs = {"input_ids": tokens} if "input_ids" in wanted else {}
    if main in ("input_values", "input_features"):
        inputs[main] = make_sounds(model.config, main)
    if inputs and "attention_mask" in wanted:
        inputs["attention_mask"] = torch.ones(next(iter(inputs.values())).shape[:2], dtype=torch.long)
        inputs["attention_mask"][1, padded] = 0
    if main == "pixel_values" or (wanted.keys() & {"pixel_values", "grid_thw"} and not model.can_generate()):
        inputs |= make_images(model.config, wanted)
    if "decoder_input_ids" in wanted:
        inputs["decoder_input_ids"] = tokens[:, :12].flip(1)
    return inputs
