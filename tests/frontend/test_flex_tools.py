"""FlexAttention with the cache, the checks, the reports, CUDA graphs and the GPU's kernels."""

import dataclasses
import logging

import pytest
import torch
from checking import compiled, normal, slow_on_the_cpu, with_gradients
from flex_cases import attend, block_mask, capped, check_training, dense, operands, window
from flex_cases import small_tiles_and_any_device as small_tiles_and_any_device
from host_cuda import DEVICES, HostCuda

import fusewright
from benchmarks import flex as benchmark
from fusewright.frontend import compiled as compiled_graphs
from fusewright.runtime import driver
from fusewright.runtime.cuda_graphs import obstacle
from fusewright.runtime.flex import loop
from fusewright.torch_private import dynamo

SHAPE = (1, 1, 70, 91)


def biased(table):
    return lambda score, b, h, i, j: capped(score, b, h, i, j) + table[h, i - j]


def program_for(blocks):
    return lambda q, k, v, table: attend(q, k, v, biased(table), blocks)


def expected_for(mask):
    return with_gradients(lambda q, k, v, table: dense(q, k, v, biased(table), mask))


def inputs_on(device, dtype=torch.float32):
    return [*operands(device, dtype=dtype), normal(4, 160, device=device)]


@slow_on_the_cpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_start_neither_traces_nor_plans(dynamic, device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEWRIGHT_GRAPH_CACHE", "1")
    for _ in range(2):
        # A call leaves marks on the tensors that it saves, which a new process would not have.
        program, inputs = program_for(block_mask(window, SHAPE, device)), inputs_on(device)
        torch.compiler.reset()
        ours = torch.compile(program, backend="fusewright", fullgraph=True, dynamic=dynamic)
        torch.testing.assert_close(with_gradients(ours)(*inputs), expected_for(window)(*inputs))
        monkeypatch.setattr(dynamo, "aot_compile", None)
        monkeypatch.setattr(driver, "compile_primitives", None)


@slow_on_the_cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_check_passes_both_passes(dtype, device, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    check_training(inputs_on(device, dtype), biased, window, block_mask(window, SHAPE, device))


@slow_on_the_cpu
@pytest.mark.parametrize("name", ["flex_attention", "flex_attention_backward"])
def test_the_check_names_a_loop_that_is_wrong(name, device, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    graph_of = "forward_graph" if name == "flex_attention" else "backward_graph"
    right = getattr(loop, graph_of)
    monkeypatch.setattr(loop, graph_of, lambda op, x: right(dataclasses.replace(op, scale=0.26), x))
    ours = with_gradients(compiled(program_for(block_mask(window, SHAPE, device)))[0])
    with pytest.raises(fusewright.DivergenceError, match=rf"{name}\b"):
        ours(*inputs_on(device))


@slow_on_the_cpu
def test_the_report_lists_the_kernels_of_a_tile_and_can_be_saved(device, tmp_path):
    program = program_for(block_mask(window, SHAPE, device))
    report = fusewright.explain(program, *inputs_on(device))
    assert [call.op for call in report.library_calls] == ["flex_attention"]
    assert sum({"tanh", "exponential_sum"} <= set(kernel.ops) for kernel in report.kernels) == 1
    report.save(tmp_path / "page.html")
    assert "flex_attention" in (tmp_path / "page.html").read_text()


@slow_on_the_cpu
def test_only_a_block_mask_keeps_a_plan_from_cuda_graphs(device):
    reasons = []
    for blocks in (None, block_mask(window, SHAPE, device)):
        ours, report = compiled(program_for(blocks))
        ours(*inputs_on(device))
        reasons += map(obstacle, report.runs)
    assert reasons == [None, "flex_attention needs the host while it runs"]


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [None, window])
def test_cuda_graphs_give_the_same_results(mask, caplog):
    device = torch.device("cuda", 0)
    program = program_for(mask and block_mask(mask, SHAPE, device))
    ours = with_gradients(torch.compile(program, backend="fusewright", mode="reduce-overhead"))
    with caplog.at_level(logging.WARNING, "fusewright"):
        for step in range(4):
            inputs = [x * (1 + step / 8) for x in inputs_on(device)]
            expected = expected_for(mask)(*inputs)
            torch.testing.assert_close(ours(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert ("without CUDA graphs" in caplog.text) == (mask is not None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("host-h100", torch.bfloat16), ("host-sm80", torch.float32)]
)
def test_the_kernels_of_a_gpu_on_the_host(name, dtype, monkeypatch):
    backend, device = HostCuda(DEVICES[name]), torch.device("cpu")
    monkeypatch.setattr(loop, "GPU_TILE", (1 << 15, 1 << 11))
    monkeypatch.setattr(
        compiled_graphs, "compile_graph", lambda x: driver.compile_graph(x, lambda _: backend)
    )
    blocks = block_mask(window, SHAPE, device)
    report = check_training(inputs_on(device, dtype), biased, window, blocks)
    assert all("KERNEL(" in kernel.source for kernel in report.kernels)


@slow_on_the_cpu
def test_more_tiles_compile_no_more_kernels(device, caplog):
    def band(b, h, i, j):
        return (j <= i) & (i - j < 16)

    ours = compiled(attend, dynamic=True)[0]
    with caplog.at_level(logging.INFO, "fusewright"):
        # The first two make Dynamo's graph general, and leave the GPU's classes of short rows.
        for length in (256, 1024, 2048):
            caplog.clear()
            inputs = operands(device, lengths=(length, length))
            actual = ours(*inputs, capped, block_mask(band, (1, 1, length, length), device))
            torch.testing.assert_close(actual, dense(*inputs, capped, band))
    # The kernel that scales the whole log-sum-exp may have another variant at the new length.
    assert caplog.text.count("compiled a kernel again") <= 1


@slow_on_the_cpu
def test_a_block_mask_with_too_few_rows_is_refused(device):
    blocks = block_mask(window, (1, 1, 40, 91), device)
    blocks.seq_lengths = (70, 91)
    with pytest.raises(fusewright.InputError, match="70 queries need 5 rows of blocks"):
        compiled(attend)[0](*operands(device), None, blocks)


@slow_on_the_cpu
def test_the_benchmark_runs_and_checks_its_results(device, capsys):
    arguments = ["--device", device.type, "--no-inductor", "--shape", "2", "2", "150", "16"]
    assert benchmark.main([*arguments, "--filter", "capped|document"]) == 0
    assert "capped_window" in capsys.readouterr().out
