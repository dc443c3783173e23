"""Pretrained models, which the first run downloads."""

import copy
import functools
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from frontend.checking import compiled

pytestmark = pytest.mark.slow

GPT2 = "distilbert/distilgpt2"
TEXT = (
    "A compiler turns a program into kernels. Each kernel reads its inputs once, keeps what it can "
    "in registers, and writes its outputs once. Memory is slow and arithmetic is fast, so the "
    "fewer bytes move, the sooner the answer comes. The answer must also be right."
)


@pytest.fixture
def model(device):
    torch._dynamo.reset()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    except OSError as error:
        pytest.skip(f"{GPT2} cannot be downloaded: {error}")
    model.loss_type = "ForCausalLM"  # Unset, it logs a warning, which breaks the graph.
    return model.to(device).eval()


@pytest.fixture
def tokens(device):
    return transformers.AutoTokenizer.from_pretrained(GPT2)(TEXT, return_tensors="pt").input_ids.to(
        device
    )


def generate(model, tokens, **options):
    return model.generate(
        tokens[:, :9], max_new_tokens=20, do_sample=False, pad_token_id=0, **options
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_text_is_eagers(cache, model, tokens):
    options = {"cache_implementation": cache, "disable_compile": True}
    expected = generate(model, tokens, **options)
    ours, report = compiled(model.forward, dynamic=None)
    model.forward = functools.wraps(model.forward)(lambda *args, **kwargs: ours(*args, **kwargs))
    assert torch.equal(generate(model, tokens, **options), expected)
    assert report.kernels
    assert not report.fallbacks


def test_fine_tuning_follows_eagers_losses(model, tokens):
    def losses(module, forward):
        optimiser = torch.optim.AdamW(module.parameters(), lr=2e-5, fused=True)
        curve = []
        for step in range(30):
            window = tokens[:, step % 3 * 16 :][:, :16].clone(memory_format=torch.contiguous_format)
            loss = forward(input_ids=window, labels=window, use_cache=False).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            curve.append(loss.item())
        return curve

    theirs = copy.deepcopy(model)
    expected = losses(theirs, theirs)
    ours, report = compiled(model)
    assert losses(model, ours) == pytest.approx(expected, abs=2e-3)
    assert expected[-1] < expected[2] / 2
    assert report.kernels
    assert not report.fallbacks


def test_minilm_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "minilm.py"))
    assert example["main"]() == 0


def test_generate_example(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))
    options = ["--model", GPT2, "--device", "cpu", "--tokens", "8"]
    assert example["main"](["The capital of France is", *options]) == 0
    _, eager, ours = re.split(r".* tokens a second:\n", capsys.readouterr().out)
    assert ours == eager and ours.strip()
