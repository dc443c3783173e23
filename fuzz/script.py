"""A program as a Python script. The fuzzer runs this very text, so a saved one is the same case."""

from __future__ import annotations

from fuzz.arguments import FLEX_PRELUDE, PRELUDE
from fuzz.program import Program
from fuzz.rehearsal import Rehearsal, Unfit

_RUNNER = """\
def results(function, arguments):
    leaves = [x.requires_grad_() for x in arguments if BACKWARD and x.is_floating_point()]
    outputs = function(*arguments)
    roots = [y for y in outputs if y.requires_grad]
    places = [torch.arange(y.numel(), device=y.device).view(y.shape) for y in roots]
    weights = [(i * i % 7 - 2).to(y.dtype) for i, y in zip(places, roots)]
    grads = torch.autograd.grad(roots, leaves, weights, materialize_grads=True) if roots else []
    return [*outputs, *grads]


if __name__ == "__main__":
    import fusewright

    compiled = torch.compile(program, backend="fusewright", dynamic=DYNAMIC, fullgraph=True)
    for ours, theirs in zip(calls(DEVICE), calls(DEVICE)):
        if not (DYNAMO or BACKWARD):  # torch.compile makes a view of an input by itself.
            compiled = fusewright.trace(program, *ours, dynamic=DYNAMIC)
        actual, expected = results(compiled, ours), results(program, theirs)
        torch.testing.assert_close([actual, ours], [expected, theirs], equal_nan=True)
"""


def script_of(program: Program, device: str = "cpu") -> str:
    """Raises `Unfit` unless every call has one right result."""
    steps = program.live_steps(with_shapes=False)
    parameters = [step.name for step in steps if step.feed]
    body = [f"    {step.name} = {step.text}" for step in steps if not step.feed]
    if not body:
        raise Unfit("nothing is computed")
    calls = []
    for sizes in program.calls:
        rehearsal = Rehearsal(sizes, backward=program.backward)
        for step in program.live_steps(with_shapes=True):
            rehearsal.run(step)
        arguments = (f"        {rehearsal.arguments[name]}," for name in parameters)
        calls += ["    yield [", *arguments, "    ]"]
    flags = f"{device!r}, {program.dynamic}, {program.backward}, {program.dynamo}"
    returned = f"    return [{', '.join(program.outputs)}]"
    sections = [
        PRELUDE.rstrip(),
        *([FLEX_PRELUDE.rstrip()] if any("flex(" in line for line in body) else []),
        f"DEVICE, DYNAMIC, BACKWARD, DYNAMO = {flags}",
        "\n".join([f"def program({', '.join(parameters)}):", *body, returned]),
        "\n".join(["def calls(device):", *calls]),
        _RUNNER,
    ]
    return "\n\n\n".join(sections)
