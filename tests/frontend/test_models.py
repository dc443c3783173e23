"""Hugging Face models in small configurations, with random weights and no dropout."""

import copy

import pytest
import torch
import transformers
from frontend.checking import compiled, normal
from torch._dynamo.utils import counters

from fusewright.frontend.backend import compile_module
from fusewright.frontend.settings import Settings

WIDTH = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
VOCABULARY = {"vocab_size": 101}
CONFIGS = {
    "BertForMaskedLM": WIDTH | NO_DROPOUT | VOCABULARY,
    "GPT2LMHeadModel": VOCABULARY
    | {
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 2,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    }
    | {"bos_token_id": 0, "eos_token_id": 0},
    "LlamaForCausalLM": WIDTH | VOCABULARY | {"num_key_value_heads": 2},
    "T5ForConditionalGeneration": VOCABULARY
    | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
    | {"decoder_start_token_id": 0},
    "ViTForImageClassification": WIDTH | NO_DROPOUT | {"image_size": 16, "patch_size": 4},
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [16, 32],
        "depths": [1, 1],
    },
    "DeepseekV3ForCausalLM": WIDTH
    | VOCABULARY
    | {"num_key_value_heads": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    | {
        "kv_lora_rank": 8,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}
FALLBACKS = {"DeepseekV3ForCausalLM": ["aten.histc.default"]}
IN_EVERY_RUN = ("BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM")


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def build(name, device, **changes):
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**CONFIGS[name] | changes))
    # Where it is unset the model logs a warning, which breaks the graph.
    model.loss_type = model.loss_type or "ForCausalLM"
    return model.to(device)


def batch(name, device, length=12):
    if "Image" in name:
        return {
            "pixel_values": normal(4, 3, 16, 16, device=device),
            "labels": torch.arange(4, device=device) % 2,
        }
    tokens = torch.arange(3 * length, device=device).view(3, length) ** 2 % 97 + 1
    mask = torch.ones_like(tokens)
    mask[0, length // 2 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.roll(1)}


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        pytest.param(
            name, dynamic, marks=[pytest.mark.slow] * (dynamic or name not in IN_EVERY_RUN)
        )
        for name in CONFIGS
        for dynamic in (False, True)
    ],
)
def test_outputs_and_gradients(name, dynamic, device):
    theirs = build(name, device).train()
    mine = copy.deepcopy(theirs)
    ours, report = compiled(mine, dynamic=dynamic)
    actual, expected = ours(**batch(name, device)), theirs(**batch(name, device))
    forward_kernels = len(report.kernels)
    for output in (actual, expected):
        output.loss.backward()
    assert_near((actual.loss, actual.logits), (expected.loss, expected.logits))
    assert_near(*({key: p.grad for key, p in m.named_parameters()} for m in (mine, theirs)))
    assert_near(dict(mine.named_buffers()), dict(theirs.named_buffers()))
    assert 0 < forward_kernels < len(report.kernels)
    assert {call.op for call in report.fallbacks} == set(FALLBACKS.get(name, ()))


def test_an_encoder_layer_takes_three_kernels(device):
    counts = []
    for layers in (1, 2):
        model = build("BertForMaskedLM", device, num_hidden_layers=layers).bert.eval()
        inputs = batch("Bert", device)
        del inputs["labels"]
        ours, report = compiled(model)
        with torch.no_grad():
            assert_near(ours(**inputs)[0], model(**inputs)[0])
        assert not report.fallbacks
        counts.append(len(report.kernels))
    assert 0 < counts[1] - counts[0] <= 3


@pytest.mark.slow
def test_every_length_needs_one_graph_and_few_variants(device):
    model = build("BertForMaskedLM", device, attn_implementation="eager").bert.eval()
    plans = set()

    def backend(module, inputs):
        return compile_module(module, inputs, Settings(), lambda plan, _: plans.add(plan))

    ours, before = (
        torch.compile(model, backend=backend, dynamic=True),
        counters["stats"]["unique_graphs"],
    )
    with torch.no_grad():
        for length in (128, *range(2, 513)):
            inputs = batch("Bert", device, length)
            del inputs["labels"]
            assert_near(ours(**inputs)[0], model(**inputs)[0])
    assert counters["stats"]["unique_graphs"] == before + 1
    (plan,) = plans
    variants = [len(step.runner.variants) for step in plan.recipe.steps if hasattr(step, "runner")]
    assert 0 < max(variants) <= 12


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(cache, device):
    model = build("LlamaForCausalLM", device).eval()
    prompt = batch("Llama", device)["input_ids"][:1]
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    expected = model.generate(prompt, **options)
    model.forward, report = compiled(model.forward, dynamic=None)
    assert torch.equal(model.generate(prompt, **options), expected)
    assert report.kernels
    assert not report.fallbacks
