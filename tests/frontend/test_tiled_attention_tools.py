"""Tiled attention with the cache, the checks, the reports, CUDA graphs and a whole model."""

import copy
import logging

import pytest
import torch
from checking import compiled, slow_on_the_cpu, with_gradients
from flex_cases import attend, block_mask, capped, dense
from tiled_cases import TILE, heads, hosted, padded, tiled_kernels, window
from tiled_cases import hopper as hopper

import fusewright
from benchmarks.accuracy import assert_accurate, float64_reference
from fusewright.loops.attention.rows import ThreadRows
from fusewright.runtime import driver, kernels
from fusewright.runtime.cuda_graphs import obstacle
from fusewright.runtime.serialization import dump_plan, load_plan

LENGTHS = (200, 260)


def program_for(device):
    blocks = block_mask(window, (1, 1, *LENGTHS), device, TILE)
    return lambda q, k, v: attend(q, k, v, capped, blocks)


def assert_trains(ours, inputs):
    eager = with_gradients(lambda *x: dense(*x, capped, window))
    assert_accurate(with_gradients(ours)(*inputs), eager(*inputs), float64_reference(eager, inputs))


@slow_on_the_cpu
def test_a_plan_is_read_back_with_no_scheduling(device, monkeypatch):
    ours, report = compiled(program_for(device))
    with_gradients(ours)(*heads(device, 1, (2, 1), LENGTHS))
    stored = [(dump_plan(x), run.arguments, x(*run.arguments)) for x, run in report.runs.items()]
    monkeypatch.setattr(kernels, "_runners", type(kernels._runners)())
    monkeypatch.setattr(kernels, "build_variant", None)
    assert len(stored) == 2
    for data, arguments, expected in stored:
        plan = load_plan(data, hosted if device.type == "cpu" else driver.backend_for)
        torch.testing.assert_close(plan(*arguments), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_second_start_neither_traces_nor_plans(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEWRIGHT_GRAPH_CACHE", "1")
    for _ in range(2):
        torch.compiler.reset()
        ours = torch.compile(program_for(device), backend="fusewright", fullgraph=True)
        assert_trains(ours, heads(device, 1, (2, 1), LENGTHS))
        monkeypatch.setattr(driver, "compile_primitives", None)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cuda_graphs_replay_both_passes(device, caplog):
    ours = torch.compile(program_for(device), backend="fusewright", mode="reduce-overhead")
    with caplog.at_level(logging.WARNING, "fusewright"):
        for step in range(4):
            assert_trains(ours, [x * (1 + step / 8) for x in heads(device, 1, (2, 1), LENGTHS)])
    assert "without CUDA graphs" not in caplog.text


@slow_on_the_cpu
def test_the_report_shows_a_kernel_with_its_schedule(device, tmp_path):
    report = fusewright.explain(program_for(device), *heads(device, 1, (2, 1), LENGTHS))
    (kernel,) = tiled_kernels(report)
    assert (kernel.name, kernel.ops) == ("flex_attention", ["flex_attention"])
    assert not report.library_calls and not any(map(obstacle, report.runs))
    assert [x.limit for x in report.steps if x.name == "flex_attention"] == [None]
    report.save(tmp_path / "page.html")
    assert "flex_attention" in (tmp_path / "page.html").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_check_passes_both_passes_and_names_a_kernel_that_is_wrong(device, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    inputs = heads(device, 1, (2, 1), LENGTHS)
    assert_trains(compiled(program_for(device))[0], inputs)
    torch.compiler.reset()
    monkeypatch.setattr(kernels, "_runners", type(kernels._runners)())
    monkeypatch.setattr(ThreadRows, "rescale_sums", lambda _: None)
    with pytest.raises(fusewright.DivergenceError, match="flex_attention"):
        compiled(program_for(device))[0](*inputs)


@slow_on_the_cpu
def test_a_block_mask_with_too_few_rows_is_refused(device):
    blocks = block_mask(window, (1, 1, 100, 260), device, TILE)
    blocks.seq_lengths = LENGTHS
    with pytest.raises(fusewright.InputError, match="block mask is too small"):
        compiled(attend)[0](*heads(device, 1, (2, 1), LENGTHS), None, blocks)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_fine_tuning_on_padded_batches_follows_eagers_loss(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    model, size = transformers.LlamaForCausalLM(config).to(device), 640
    starts, strides = torch.randint(1, 5, (2, 50, 4, 1), device=device)
    batches = (starts + strides * torch.arange(size, device=device)) % 256
    masks = [padded(x, size, device) for x in torch.randint(100, size, (50, 4)).tolist()]

    def loss_of(model, tokens, mask):
        labels = torch.where(mask[:, 0, -1], tokens, -100)
        with torch.autocast(device.type, torch.bfloat16):
            return model(tokens, attention_mask=mask, labels=labels).loss

    def curve(loss_of, model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-4), []
        for tokens, mask in zip(batches, masks, strict=True):
            losses.append(loss_of(model, tokens, mask))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach()

    ours, report = compiled(loss_of, fullgraph=False)
    expected, actual = curve(loss_of, copy.deepcopy(model)), curve(ours, model)
    assert len(tiled_kernels(report)) == 50 * 2 * config.num_hidden_layers
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)
