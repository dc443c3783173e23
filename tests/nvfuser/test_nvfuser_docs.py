import re
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "shape"), [("nvfuser.md", (3, 2)), ("scheduling.md", (8,))])
def test_the_opening_example_runs(page, shape, capsys):
    variables = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1], variables)
    assert variables["y"].shape == torch.Size(shape)
    assert "sum(" in capsys.readouterr().out
