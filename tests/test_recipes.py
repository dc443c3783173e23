"""Each recipe runs as it is printed, on our kernels, and gives what it does in eager."""

import re
from pathlib import Path

import pytest
import torch
import transformers

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()

pytestmark = pytest.mark.usefixtures("_in_an_empty_folder", "_on_the_default_device")


@pytest.fixture
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def _on_the_default_device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("a recipe takes the GPU if there is one")


def require_model(name):
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def run(heading, caplog, edit=lambda code: code):
    """The variables of the recipe in eager and compiled, and how many graphs were compiled."""
    code = edit(re.search(rf"## {heading}.*?```python\n(.*?)```", PAGE, re.S)[1])
    caplog.set_level("INFO", "fusewright")
    found = []
    for stance in ("force_eager", "default"):
        torch.compiler.reset()
        torch.manual_seed(0)
        found.append({"__name__": "__main__"})
        with torch.compiler.set_stance(stance):
            exec(code, found[-1])
    return *found, len(re.findall(r"compiled .*\) in [\d.]+ s", caplog.text))


def test_an_optimiser_follows_its_schedule_and_compiles_once(caplog):
    eager, ours, graphs = run("An optimiser", caplog)
    torch.testing.assert_close(ours["model"].state_dict(), eager["model"].state_dict())
    assert graphs == 1


@pytest.mark.slow
def test_trainer_trains_and_saves_a_lora(caplog):
    pytest.importorskip("peft")
    pytest.importorskip("accelerate")
    require_model("distilbert/distilgpt2")

    def without_dropout(code):
        """Our random numbers are not eager's."""
        options = "attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0"
        return code.replace("LM.from_pretrained(name)", f"LM.from_pretrained(name, {options})")

    eager, ours, graphs = run("Hugging Face", caplog, without_dropout)
    losses = [x["trainer"].state.log_history[-1]["train_loss"] for x in (ours, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert all(x.any() for name, x in ours["model"].named_parameters() if "lora_B" in name)
    assert Path("adapter/adapter_model.safetensors").is_file()
    assert graphs == 2  # A forward and a backward pass.


@pytest.mark.slow
def test_sentence_transformers_encodes_batches_of_any_length(caplog):
    pytest.importorskip("sentence_transformers")
    require_model("sentence-transformers/all-MiniLM-L6-v2")
    eager, ours, graphs = run("sentence-transformers", caplog)
    torch.testing.assert_close(ours["embeddings"], eager["embeddings"])
    assert graphs == 1
