import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "moe.md"


def test_the_pytorch_examples_run():
    variables = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if "import jax" not in block:
            exec(block, variables)
    assert variables["mask"].sum(1).eq(8).all()
    assert variables["layer"].gate.weight.grad.any()
