"""The manual's Python blocks run, and its links lead somewhere."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PIECE = re.compile(r"^#+ (?P<heading>.*?)$|^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S)

LLAMA = """
import torch, transformers
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
tokens = torch.tensor([[3, 4, 5]])
"""
GIVEN = {
    ("pytorch.md", "Using fusewright from PyTorch"): """
import torch, fusewright
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
inputs, keywords = [torch.randn(3, 8)], {}
""",
    ("pytorch.md", "Hugging Face"): f"""{LLAMA}
# Every token ends the text, so that only the prompt's graph is compiled.
model.generation_config.eos_token_id, model.generation_config.pad_token_id = list(range(32)), 0
""",
    ("serving.md", "Serving a decoder"): f"{LLAMA}model.eval()",
    ("training.md", "A loss without whole logits"): f"""{LLAMA}
optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.1), [tokens]
""",
    ("distributed.md", "Modules"): """
import os
mlp = torch.nn.ModuleDict({"up": torch.nn.Linear(8, 16), "down": torch.nn.Linear(16, 8)})
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
""",
}
"""What a section takes the reader to have already."""


def run_blocks(page, folder):
    """Run the blocks in order and in one namespace, and count them."""
    text, namespace, count = page.read_text(), {"__name__": "__main__"}, 0
    os.chdir(folder)
    for piece in PIECE.finditer(text):
        if piece["language"] == "python":
            earlier_lines = "\n" * text.count("\n", 0, piece.start("code"))  # For tracebacks.
            exec(compile(earlier_lines + piece["code"], str(page), "exec"), namespace)
            count += 1
        else:
            exec(GIVEN.get((page.name, piece["heading"]), ""), namespace)
    return count


@pytest.fixture(scope="module")
def reader():
    """Another process, since examples register ops, start process groups and set up logging."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def headings(page):
    return [piece["heading"] for piece in PIECE.finditer(page.read_text()) if piece["heading"]]


# The recipes need other packages and a download, so `test_recipes.py` runs them.
WITH_CODE = [x for x in PAGES if "```python" in x.read_text() and x.name != "recipes.md"]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_python_blocks_run(reader, page, tmp_path):
    assert reader.submit(run_blocks, page, tmp_path).result() == page.read_text().count("```python")


def test_a_fault_in_a_later_block_is_seen(reader, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n```sh\nls -l\n```\n\n```python\nx / 0\n```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        reader.submit(run_blocks, page, tmp_path).result()
    assert 'page.md", line 10' in str(caught.value.__cause__)


def test_each_given_belongs_to_a_section():
    assert GIVEN.keys() <= {(page.name, heading) for page in PAGES for heading in headings(page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            slugs = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings(target)]
            assert anchor in slugs


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}
