"""The command line, on saved programs and on scripts as people save them."""

import json
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from typer.testing import CliRunner

import fusewright
from fusewright.cli.main import app

MODEL = """\
import torch
print("café")
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
inputs = [torch.randn(3, 4)]
"""
FUSION = """\
import torch
from nvfuser_direct import FusionDefinition, DataType
with FusionDefinition() as fd:  # déjà vu
    x = fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Float)
    fd.add_output(fd.ops.tanh(fd.ops.mul(x, fd.define_scalar(None, dtype=DataType.Double))))
inputs = [torch.testing.make_tensor((8,), dtype=torch.float32, device="cuda:0"), 2.0]
fd.execute(inputs)
"""
WRONG = MODEL + 'overrides = {"tanh": lambda x: x.sin()}\n'


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def facts(*arguments, status=0):
    return json.loads(invoke(*arguments, "--json", status=status).stdout)


def script(folder, text):
    path = folder / "mes modèles" / "répro 1.py"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


@pytest.fixture
def saved(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Tanh())
    fusewright.trace(model, torch.tensor([1, 2]), dynamic=True).save(tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


@pytest.fixture(params=["saved", "model", "fusion"])
def target(request, device, tmp_path):
    if request.param == "saved":
        return request.getfixturevalue("saved"), "--device", device.type
    return script(tmp_path, MODEL if request.param == "model" else FUSION), "--device", device.type


def test_each_command_works_on_each_kind_of_target(target, tmp_path):
    (kernel,) = facts("explain", *target)["kernels"]
    assert "tanh" in kernel["ops"] and "tanh" in invoke("explain", *target).stdout
    assert facts("bisect", *target, "--gradients") == {"divergence": None}
    times = facts("bench", *target, "--seconds", 0)
    assert times["speedup"] == pytest.approx(times["replay_seconds"] / times["optimised_seconds"])
    for suffix, mark in ((".py", "torch.tanh"), (".mlir", "stablehlo.tanh"), (".dot", "digraph")):
        invoke("export", *target, "-o", tmp_path / f"out{suffix}")
        assert mark in (tmp_path / f"out{suffix}").read_text()
    invoke("export", *target, "-o", tmp_path / "out.safetensors")
    assert (
        fusewright.load(tmp_path / "out.safetensors").to_python()
        == invoke("export", tmp_path / "out.safetensors").stdout
    )


def test_a_divergence_gives_status_1_and_a_script_that_bisects_again(tmp_path):
    path, repro = script(tmp_path, WRONG), tmp_path / "small.py"
    result = invoke("bisect", path, "--repro", repro, status=1)
    assert "tanh is wrong in the stage 'handler'" in result.stdout and "checking" in result.stderr
    found = facts("bisect", repro, status=1)["divergence"]
    assert (found["stage"], found["op"]) == ("handler", "tanh") and found["error"] > 0
    assert facts("bench", path, status=1)["kind"] == "DivergenceError"


def test_a_saved_program_takes_its_inputs_from_a_file(saved, tmp_path):
    data = tmp_path / "inputs.safetensors"
    safetensors.torch.save_file({"input": torch.tensor([4, 0, 3])}, data)
    assert "tensor<3xi64>" in facts("export", saved, "--to", "stablehlo", "--inputs", data)["text"]
    invoke("explain", saved, "--inputs", data, "--html", tmp_path / "report.html")
    assert "Kernel 1" in (tmp_path / "report.html").read_text()
    safetensors.torch.save_file({"other": torch.ones(1)}, data)
    assert "no tensor called 'input'" in facts("bisect", saved, "--inputs", data, status=2)["error"]


def test_bad_input_gives_status_2_and_names_the_cause(saved, tmp_path):
    (tmp_path / "damaged").write_bytes(saved.read_bytes()[:-3])
    for arguments, cause in [
        (["bisect", tmp_path / "absent"], "is not a file"),
        (["explain", tmp_path / "damaged"], "damaged"),
        (["bench", script(tmp_path, "x = 1")], "must define"),
        (["bench", saved, "--device", "tpu"], "expected one of the devices"),
        (["export", saved, "-o", tmp_path / "out.txt"], "known suffix"),
        (["export", saved, "-o", saved, "--to", "dot"], "would replace"),
        (["export", saved, "-o", tmp_path / "absent" / "out.py"], "No such file"),
        (["run", tmp_path / "absent.py"], "is not a file"),
        (["run", "--device", "tpu", script(tmp_path, "x = 1")], "expected one of the devices"),
    ]:
        result = invoke(*arguments, status=2)
        assert cause in result.stderr and "Traceback" not in result.stderr
    assert "ZeroDivisionError" in invoke("bisect", script(tmp_path, "1 / 0"), status=2).stderr


def test_run_passes_on_arguments_and_the_scripts_status(tmp_path):
    path = script(tmp_path, FUSION + "import sys\nprint(sys.argv[1:])\nsys.exit(7)\n")
    assert (
        "['--flag', 'é']" in invoke("run", "--device", "cpu", path, "--flag", "é", status=7).stdout
    )


def test_a_misplaced_device_is_explained(tmp_path):
    path = script(tmp_path, "import sys\nprint(sys.argv[1:])\n")
    late = invoke("run", path, "--device=cpu")
    assert "['--device=cpu']" in late.stdout and "put it first" in late.stderr
    assert not invoke("run", "--device", "cpu", path, "--device", "own").stderr
    assert "after the command" in invoke("--device", "cpu", "run", path, status=2).stderr


def test_the_cache_is_reported_and_cleared_but_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    (tmp_path / f"{'a' * 64}.bin").write_bytes(bytes(10))
    (tmp_path / "notes.txt").write_text("mine")
    info = facts("cache", "info")
    assert (info["directory"], info["entries"], info["bytes"]) == (str(tmp_path), 1, 10)
    assert facts("cache", "clear") == {"removed": 1, "left": 0}
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_doctor_runs_a_kernel_and_says_what_to_install(monkeypatch):
    found = facts("doctor")
    assert found["versions"]["fusewright"] == fusewright.__version__
    assert [entry["problem"] for entry in found["devices"]] == [None] * (
        1 + torch.cuda.device_count()
    )

    def missing():
        raise fusewright.FusewrightError("NVRTC could not be loaded")

    monkeypatch.setattr("fusewright.cuda.nvrtc.version", missing)
    assert "pip install cuda-bindings" in invoke("doctor").stdout


def test_help_lists_the_commands_without_importing_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "fusewright", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(
        name in done.stdout
        for name in ("explain", "bisect", "export", "bench", "run", "cache", "doctor")
    )
    assert "torch" not in done.stderr


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ("lambda x: x.view(3)", "invalid for input of size 4"),
        ("lambda x: x // x", "in PyTorch itself.*ZeroDivisionError"),
    ],
)
def test_a_model_that_fails_in_pytorch_too_is_bad_input(model, complaint, tmp_path):
    text = f"import torch\nmodel = {model}\ninputs = [torch.arange(4)]"
    assert re.search(complaint, facts("bisect", script(tmp_path, text), status=2)["error"])


def test_what_a_model_prints_stays_out_of_the_json(tmp_path):
    text = "import torch\nmodel = lambda x: print('hello') or x + 1\ninputs = [torch.ones(4)]"
    assert facts("bisect", script(tmp_path, text)) == {"divergence": None}


def test_a_model_of_pytorchs_own_layers_is_located_in_those_layers(tmp_path):
    assert "activation.py" in invoke("bisect", script(tmp_path, WRONG), status=1).stdout
