"""Pretrained MiniLM through every path. It is downloaded from the Hugging Face hub once."""

import copy
import linecache
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from consumers import run_python, run_stablehlo
from planted import FAULTS

import fusewright
from benchmarks.model_zoo import MODELS

transformers = pytest.importorskip("transformers")
LENGTHS = (3, 12, 41)
"""12 is also the number of heads, at which a wrong swap still has the right shape."""

IN_A_NEW_PROCESS = """
import sys, safetensors.torch, torch, fusewright
program = fusewright.load(sys.argv[1], "cpu")
for path in sys.argv[2:]:
    data = safetensors.torch.load_file(path)
    expected = data.pop("expected")
    torch.testing.assert_close(program(**data).last_hidden_state, expected, rtol=0, atol=1e-4)
assert "transformers" not in sys.modules
"""


def pretrained(dtype=torch.float32):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModel.from_pretrained(name, dtype=dtype).eval()


@pytest.fixture(scope="module")
def model():
    return pretrained()


@pytest.fixture(scope="module")
def program(model):
    return fusewright.trace(model, **tokens(7), dynamic=True)


def tokens(length, device="cpu"):
    ids = torch.randint(1000, 30000, (2, length), generator=torch.Generator().manual_seed(length))
    ids[1, -1] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("length", LENGTHS)
@torch.no_grad()
def test_replay_kernels_and_python_match_eager_at_other_lengths(model, program, length):
    inputs, expected = tokens(length), model(**tokens(length))
    assert type(program(**inputs)) is type(expected)
    for result in (program(**inputs), program.replay(**inputs), run_python(program, **inputs)):
        assert_matches(dict(result), dict(expected))


@torch.no_grad()
def test_it_matches_after_save_and_load_in_a_new_process(model, program, tmp_path):
    program.save(tmp_path / "minilm.safetensors")
    for length in LENGTHS:
        data = tokens(length) | {"expected": model(**tokens(length)).last_hidden_state}
        safetensors.torch.save_file(data, tmp_path / str(length))
    paths = [tmp_path / str(name) for name in ("minilm.safetensors", *LENGTHS)]
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, *paths], check=True)


@pytest.mark.gpu
@torch.no_grad()
def test_its_architecture_matches_on_a_gpu_and_moves_between_devices(tmp_path):
    model, _ = MODELS["minilm"].build("cpu", torch.float32)
    program = fusewright.trace(model, **tokens(7), dynamic=True)
    on_gpu = fusewright.trace(copy.deepcopy(model).cuda(), **tokens(7, "cuda"), dynamic=True)
    on_gpu.save(tmp_path / "gpu")
    program.save(tmp_path / "cpu")
    to_gpu, to_cpu = (
        fusewright.load(tmp_path / "cpu", "cuda"),
        fusewright.load(tmp_path / "gpu", "cpu"),
    )
    for length in (*LENGTHS, 16):  # CUDA's attention pads a mask to a multiple of 8 or 16.
        for run, device in (
            (on_gpu, "cuda"),
            (on_gpu.replay, "cuda"),
            (to_gpu, "cuda"),
            (to_cpu, "cpu"),
        ):
            assert_matches(run(**tokens(length, device))[0].cpu(), model(**tokens(length))[0])
    assert fusewright.bisect(on_gpu, **tokens(12, "cuda"), gradients=True) is None


@pytest.mark.parametrize("embedded", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_it_matches_under_jaxlib(model, program, embedded):
    pytest.importorskip("jax")
    inputs = tokens(9)
    text = program.to_stablehlo(**inputs, embed_weights=embedded)
    weights = [] if embedded else program.weights.values()
    assert_matches(run_stablehlo(text, *inputs.values(), *weights), list(model(**inputs).values()))


@pytest.mark.slow
@pytest.mark.parametrize("stage", FAULTS)
def test_bisect_names_the_op_and_line_of_a_planted_fault(model, stage):
    plant, op = FAULTS[stage]
    with plant():
        found = fusewright.bisect(model, **tokens(12), gradients=stage == "gradient")
    assert (found.stage, found.op) == (stage, op)
    file, text = (
        ("modeling_bert.py", ".transpose(1, 2)")
        if op == "permute"
        else ("activations.py", "self.act(input)")
    )
    assert found.source.file.endswith(file)
    assert text in linecache.getline(found.source.file, found.source.line)


def test_bisect_finds_nothing_in_the_healthy_model(program):
    assert fusewright.bisect(program, **tokens(12)) is None


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bisect_finds_nothing_in_the_healthy_model_or_its_gradients(dtype):
    assert fusewright.bisect(pretrained(dtype), **tokens(12), gradients=True) is None
