"""Every architecture of the installed Transformers gives eager attention's result.

By default this takes a sample. FOVEA_ARCHITECTURES is `all`, or names with commas between them. An
architecture is skipped if it cannot be built small, or if eager attention fails on the inputs made for it.
"""

import os

import pytest
import torch

pytest.importorskip("transformers")

from small_models import ARCHITECTURES, build, insert_images, make_inputs, small_config

import fovea.transformers

SAMPLE = (
    "bloom,bridgetower,deepseek_v32,deepseek_v4,doge,gemma3,git,inkling2_text,minimax_m3_vl_text,mpnet,mpt,"
)
SAMPLE += "pegasus_x,qwen3_vl,t5,xglm"
REQUESTED = os.environ.get("FOVEA_ARCHITECTURES", SAMPLE).split(",")
CHOSEN = [name for name in ARCHITECTURES if REQUESTED == ["all"] or name in REQUESTED]
NONE, LEFT, RIGHT = slice(0), slice(5), slice(-7, None)


def forward(model, inputs):
    outputs = model(**inputs)
    outputs = outputs.values() if isinstance(outputs, dict) else outputs[:1]
    results = [x for x in outputs if torch.is_tensor(x) and x.is_floating_point() and x.numel()]
    # A query in left padding sees no key, and eager attention gives it an average where Fovea gives zeros.
    used = inputs.get("attention_mask", torch.ones(0)).bool()
    return [result[used] if result.shape[:2] == used.shape else result for result in results]


def generate(model, inputs, **options):
    inputs.pop("decoder_input_ids", None)
    options |= {"max_new_tokens": 3, "do_sample": False, "disable_compile": True}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    logits = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
    return logits if isinstance(logits, tuple) else None  # CTC models have a `generate` of another kind


def differentiate(model, inputs):
    """The gradients of all weights, as one vector: some are zero but for rounding."""
    with torch.enable_grad():
        loss = sum((result * torch.randn(result.shape)).sum() for result in forward(model, inputs))
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    return [torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])]


SCENARIOS = {
    "training": lambda model: differentiate(model, make_inputs(model, RIGHT)),
    "images": lambda model: generate(model, insert_images(model, make_inputs(model, LEFT))),
    "static cache": lambda model: generate(model, make_inputs(model, LEFT), cache_implementation="static"),
    "padded generation": lambda model: generate(model, make_inputs(model, LEFT)),
    "generation": lambda model: generate(model, make_inputs(model, NONE)),
    "left padding": lambda model: model.can_generate() and forward(model, make_inputs(model, LEFT)),
    "right padding": lambda model: forward(model, make_inputs(model, RIGHT)),
    "no padding": lambda model: forward(model, make_inputs(model, NONE)),
}


def run(scenario, model):
    torch.manual_seed(1)
    with torch.no_grad():
        return SCENARIOS[scenario](model)


def eager_results(architecture):
    """A small model's class and configuration, and the results of the scenarios that it passes."""
    reason = "its results are not finite"
    for narrow, shallow in [(True, True), (False, True), (True, False)]:
        try:
            blueprint = small_config(architecture, narrow, shallow)
            model = build(*blueprint, "eager")
        except Exception as error:
            reason = repr(error)
            continue
        expected = {}
        for scenario in SCENARIOS:
            try:
                results = run(scenario, model)
            except Exception as error:
                reason = repr(error)
                continue
            if results and all(result.isfinite().all() for result in results):
                expected[scenario] = results
        if expected:
            return blueprint, expected
    give_up = pytest.skip if REQUESTED == ["all"] else pytest.fail
    give_up(f"eager attention cannot run a small {architecture}: {reason[:200]}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", CHOSEN)
def test_architecture_matches_eager(architecture):
    blueprint, expected = eager_results(architecture)
    model = build(*blueprint, fovea.transformers.NAME)
    for scenario, results in expected.items():
        for ours, theirs in zip(run(scenario, model), results, strict=True):
            assert ours.shape == theirs.shape, scenario
            error, largest = (ours - theirs).abs().max().item(), theirs.abs().max().item()
            assert error <= 1e-3 * largest, scenario
