"""The benchmarks reject wrong results, survive failures and run end to end."""

import argparse
import contextlib
import itertools
import json
import math
import os
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks import (
    accuracy,
    cliffs,
    few_rows,
    host_time,
    kernels,
    models,
    moe,
    opinfo,
    plot,
    programs,
    startup,
    sweep,
    turns,
    vision,
)
from benchmarks.compare import Comparison
from benchmarks.families import FAMILIES
from benchmarks.in_cache import fit_in_cache
from benchmarks.model_zoo import MODELS
from benchmarks.program_zoo import PROGRAMS
from benchmarks.report import Column, Report
from benchmarks.worker import Worker, measure_with, workers_for
from benchmarks.workloads import WORKLOADS

QUICK = ["--device", "cpu", "--no-inductor", "--backend", "aot_eager"]


def run(command, arguments, folder):
    path = folder / "results.json"
    status = command.main([*arguments, "--json", str(path)])
    return status, json.loads(path.read_text())["rows"]


@pytest.mark.parametrize(
    ("dtype", "ulps"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.float32, 4)], ids=str
)
def test_an_exact_eager_leaves_only_the_allowance_in_ulps(dtype, ulps):
    x, eps = torch.tensor([0.5, 1.0], dtype=dtype), torch.finfo(dtype).eps
    accuracy.check(torch.abs, [x], x + ulps * eps)
    with pytest.raises(AssertionError, match="output 0: error"):
        accuracy.check(torch.abs, [x], x + (ulps + 1) * eps)


def test_twice_the_error_of_eager_is_the_limit():
    exact = torch.tensor([1.0], dtype=torch.float64)
    accuracy.assert_accurate(torch.tensor([0.5]), torch.tensor([1.25]), exact)
    with pytest.raises(AssertionError, match=r"eager's is 0\.25"):
        accuracy.assert_accurate(torch.tensor([0.49]), torch.tensor([1.25]), exact)


@pytest.mark.parametrize(
    ("eager", "actual", "message"),
    [
        ([1.0, math.nan], [1.0, 2.0], r"at \(1,\) got 2.0, eager gives nan"),
        ([1.0, 2.0], [math.nan, 2.0], "got nan"),
        ([math.inf], [-math.inf], "got -inf"),
        ([math.inf, math.nan, 1.0], [math.inf, math.nan, 1.1], "error 0.1"),
        ([2**40], [2**40 + 1], "1 of 1 values differ"),
        (True, False, "got False"),
        ([1.0], [1], "dtype is torch.int64"),
        ([1.0], [[1.0]], "shape is"),
    ],
)
def test_special_values_integers_and_types_must_be_eagers(eager, actual, message):
    x = torch.tensor(eager)
    accuracy.check(torch.clone, [x], x)
    with pytest.raises(AssertionError, match=message):
        accuracy.check(torch.clone, [x], torch.tensor(actual))


def test_complex_results_are_judged_as_their_parts():
    z = torch.tensor([1 + 1j, complex(math.inf, 1)])
    assert accuracy.float64_reference(torch.clone, [z]).dtype is torch.complex128
    accuracy.check(torch.clone, [z], z + 4j * 2**-23)
    with pytest.raises(AssertionError, match="is over the"):
        accuracy.check(torch.clone, [z], z + 5j * 2**-23)
    with pytest.raises(AssertionError, match="eager gives inf"):
        accuracy.check(torch.clone, [z], torch.full_like(z, 1 + 1j))


def test_the_reference_stays_wide_through_casts_and_leaves_inputs_alone():
    x = torch.ones(1, dtype=torch.bfloat16)
    result = accuracy.float64_reference(lambda x: x.div_(3).float().to(torch.bfloat16), [x])
    assert result.item() == 1 / 3
    assert x.item() == 1
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize("name", FAMILIES)
def test_the_sampled_check_finds_a_wrong_last_element_in_each_output(name):
    family = FAMILIES[name]
    inputs = family.build(300, 131, "cpu", torch.float32)
    family.check_sample(family.fn, inputs, family.fn(*inputs))
    for position in range(len(tree_leaves(family.fn(*inputs)))):
        outputs = tree_leaves(family.fn(*inputs))
        outputs[position].view(-1)[-1] += 0.01
        with pytest.raises(AssertionError, match="error"):
            family.check_sample(family.fn, inputs, outputs)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_in_cache_sizes_fill_much_of_a_mebibyte(workload):
    small = fit_in_cache(workload, torch.float32)
    assert 2**18 < small.floor_bytes(small.build("cpu", torch.float32)) <= 2**20


def test_a_wrong_backend_is_reported_and_not_timed():
    def off_by_one(graph, example_inputs):
        return lambda *inputs: [output + 1 for output in graph(*inputs)]

    row = Comparison("cpu", (off_by_one,)).run(lambda x: x * 2, [torch.ones(4)])
    assert list(row) == ["error"]
    assert "output 0: error 1 " in row["error"]


def test_a_view_does_not_pass_for_a_transpose():
    def view_only(graph, example_inputs):
        return lambda x: [x.t()]

    row = Comparison("cpu", (view_only,)).run(FAMILIES["transpose_to"].fn, [torch.ones(2, 3)])
    assert "not contiguous" in row["error"]


def test_inductor_compiles_beside_other_processes_and_runs_alone(monkeypatch):
    events = []

    @contextlib.contextmanager
    def own_turn():
        events.append("alone")
        yield
        events.append("beside others")

    def inductor(graph, example_inputs):
        events.append("compile")
        return lambda *inputs: events.append("run") or graph(*inputs)

    monkeypatch.setattr(turns, "own_turn", own_turn)
    monkeypatch.setattr(torch._dynamo, "lookup_backend", {"inductor": inductor}.get)
    row = Comparison("cpu", ("inductor",)).run(lambda x: x * 2, [torch.ones(4)])
    assert "error" not in row
    assert [e for e, _ in itertools.groupby(events)] == ["compile", "alone", "run", "beside others"]


def test_failed_rows_set_the_exit_status_and_stay_out_of_the_summary(tmp_path, capsys):
    options = argparse.Namespace(json=tmp_path / "results.json")
    report = Report(options, {}, [Column("speed", ("speed", ""))], ["a"])
    report.add({"name": "a", "speed": 2.0})
    report.add({"name": "b", "speed": 99.0, "error": "wrong"})
    report.add({"name": "c", "speed": 8.0})
    summary = json.loads(options.json.read_text())["summary"]
    assert summary["geometric mean"]["speed"] == pytest.approx(4)
    assert summary["min"]["speed"] == 2
    assert report.finish() == 1
    assert "FAILED wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--filter", "nothing"], "matches none of: bias_gelu"),
        (["--filter", "("], "no regular expression"),
        (["--jobs", "2", "--device", "cpu"], "--jobs needs"),
        (["--shrink", "0"], "expected a positive integer"),
        (["--json", "no/such/folder.json"], "existing folder"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        kernels.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_kernels_goes_on_after_a_failed_case(tmp_path):
    arguments = [*QUICK, "--shrink", "4096", "--filter", "masked_softmax|column_sum"]
    status, (failed, passed) = run(kernels, arguments, tmp_path)
    assert status == 1
    assert "leaves it empty" in failed["error"]
    assert passed["bytes"] == (16 + 1) * 4096 * 4
    assert {"aot_eager_share", "aot_eager_first_s", "speedup_over_eager"} <= set(passed)
    plot.main([str(tmp_path / "results.json"), str(tmp_path / "kernels.svg")])
    assert "aot_eager, geometric mean" in (tmp_path / "kernels.svg").read_text()


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced():
    with Worker("cpu") as worker:
        assert worker.measure("a", os._exit, 1) == {"name": "a", "error": "the process died"}
        assert worker.measure("b", dict, {"speed": 1}) == {"name": "b", "speed": 1}


def once_there_is(path):
    for _ in range(600):
        if path.exists():
            return {}
        time.sleep(0.1)
    return {"error": "the other row was held back"}


@pytest.mark.slow
def test_a_slow_case_need_not_hold_back_the_next(tmp_path):
    cases = {"slow": partial(once_there_is, tmp_path / "quick"), "quick": dict}
    rows = []
    with workers_for("cpu", 2) as workers:
        for row in measure_with(workers, cases, pause=False, in_order=False):
            rows.append(row)
            (tmp_path / row["name"]).touch()
    assert rows == [{"name": "quick"}, {"name": "slow"}]


@pytest.mark.slow
def test_sweep_is_plotted(tmp_path):
    sizes = ["--mebibytes", "1", "--lengths", "7", "33"]
    status, rows = run(sweep, [*QUICK, *sizes, "--filter", "softmax/float32"], tmp_path)
    assert (status, [row["length"] for row in rows]) == (0, [7, 33])
    plot.main([str(tmp_path / "results.json"), str(tmp_path / "sweep.svg")])
    assert "aot_eager, float32" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "arguments", "figure"),
    [
        (few_rows, ["--filter", "rmsnorm/1/4096"], "aot_eager_us"),
        (host_time, ["--filter", "compile"], "of_eager"),
        (models, ["--layers", "1", "--batch", "1", "--length", "8"], "step_ms"),
    ],
    ids=["few_rows", "host_time", "models"],
)
def test_commands_run(command, arguments, figure, tmp_path):
    status, (row,) = run(command, [*QUICK, *arguments], tmp_path)
    assert status == 0
    assert row[figure] > 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_model_check_passes_eager_and_fails_a_skewed_result(name, dtype):
    tiny = {"num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 64, "vocab_size": 99}
    tiny |= {"moe_intermediate_size": 16, "head_dim": 16}
    model = replace(MODELS[name], config=MODELS[name].config | tiny, batch=2, length=16)
    for scale in (1, 1.1):
        module, tokens = model.build("cpu", dtype)
        result = [tensor * scale for tensor in model.step(module, tokens)]
        assert ("error" in models.check(model, module, tokens, result)) == (scale != 1)


def test_every_program_takes_its_input():
    assert len(PROGRAMS) >= 80
    with torch.device("meta"), torch.no_grad():
        for shape, layers in PROGRAMS.values():
            assert len(torch.nn.Sequential(*layers()).eval()(torch.empty(shape))) == shape[0]


@pytest.mark.parametrize(
    ("command", "name", "shrink"),
    [
        (programs, "shufflenet_unit", 128),
        pytest.param(vision, "unet_training", 4, marks=pytest.mark.slow),
    ],
)
def test_a_module_case_passes_eager_and_fails_a_skewed_result(command, name, shrink):
    case = command.build(name, argparse.Namespace(device="cpu", shrink=shrink))
    result = case.step(case.module)
    case.check(result)
    with pytest.raises(AssertionError, match="allowed"):
        case.check(tree_map(lambda x: x * 1.001, result))


@pytest.mark.slow
def test_one_side_is_measured_beside_an_earlier_run(tmp_path):
    arguments = ["--device", "cpu", "--shrink", "128", "--match", "shufflenet", "--kernels"]
    _, (first,) = run(programs, [*arguments, "--only", "eager"], tmp_path)
    earlier = (tmp_path / "results.json").rename(tmp_path / "earlier.json")
    status, (row,) = run(
        programs, [*arguments, "--only", "fusewright", "--earlier", str(earlier)], tmp_path
    )
    assert status == 0
    assert row["speedup_over_eager"] == first["eager_us"] / row["fusewright_us"]
    assert row["eager_kernels"][0][0] == "aten::conv2d"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "arguments", "figure"),
    [
        (cliffs, ["--match", "^cache_by_index"], "ratio"),
        (opinfo, ["--match", "^(softmax|svd)$", "--check"], "backward_ratio"),
    ],
)
def test_commands_that_compare_with_eager_run(command, arguments, figure, tmp_path):
    _, (row,) = run(command, ["--device", "cpu", *arguments], tmp_path)
    assert row[figure] > 0


@pytest.mark.slow
def test_moe_counts_the_bytes_of_rows_only(tmp_path):
    _, rows = run(moe, ["--device", "cpu", "--filter", "^128x"], tmp_path)
    assert {row["name"].split("/")[1] for row in rows if "share" not in row} == {
        "map alone",
        "router",
    }


@pytest.mark.slow
def test_startup_sees_a_hit_in_the_second_process(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("FUSEWRIGHT_GRAPH_CACHE", "1")
    arguments = ["--device", "cpu", "--jobs", "bert", "--layers", "1", "--sides", "fusewright"]
    _, (row,) = run(startup, arguments, tmp_path)
    assert (row["hits"], row["same_result"]) == (1, True)
