"""What a new user does first, on an installed package: `python first_use.py SOURCE_FOLDER`."""

import sys
from pathlib import Path

import torch


def norm(x):
    return x * (x * x).mean(-1, keepdim=True).rsqrt()


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


def main():
    x = torch.randn(5, 33, device="cuda" if torch.cuda.is_available() else "cpu")
    x.requires_grad_()
    # The backend must be found by its name alone, before fusewright is imported.
    actual, expected = torch.compile(norm, backend="fusewright", fullgraph=True)(x), norm(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))

    import fusewright

    installed = Path(fusewright.__file__).parent
    assert installed.is_relative_to(sys.prefix), f"{installed} is not the installed package"
    missing = files_under(Path(sys.argv[1])) - files_under(installed)
    assert not missing, f"the package lacks {sorted(map(str, missing))}"

    layer = torch.nn.Linear(33, 4, device=x.device)
    fusewright.trace(layer, x).save("layer.safetensors")
    torch.testing.assert_close(fusewright.load("layer.safetensors")(x), layer(x))
    print("The backend, its gradients and a saved program agree with eager.")


if __name__ == "__main__":
    main()
