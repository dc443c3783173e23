"""The public names and their signatures are those of public_api.txt, which running this prints.

A line of that file may be added, or gain an optional parameter. Any other change breaks programs.
"""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

import fusewright
from fusewright import nvfuser
from fusewright.nvfuser.record.statements import OPS

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "api.md").read_text()
OWN_MODULES = ["fusewright", "fusewright.distributed", "fusewright.moe", "fusewright.jax"]
NVFUSER_MODULES = [f"fusewright.nvfuser{x}" for x in ("", ".ops", ".schedule", ".multidevice")]

MEMBERS = {
    "fusewright.Program": "__call__ replay backward weights save to_python to_dot to_stablehlo "
    "with_cuda_graphs",
    "fusewright.Divergence": "stage op source error message repro",
    "fusewright.debug.explain.Report": """
        kernels library_calls fallbacks collectives graph_breaks steps save""",
    "fusewright.debug.explain.KernelReport": """
        ops schedule source bytes_moved launches locations refusals name calls modules""",
    "fusewright.debug.explain.GraphBreak": "reason location",
    "fusewright.debug.steps.StepReport": """
        name kind runs bytes_moved flops modules locations seconds time_share limit limit_share""",
    "fusewright.debug.explain.CallReport": "op reason location",
    "fusewright.debug.communication.CollectiveReport": "op bytes location",
    "fusewright.ir.graph.Source": "file line",
    "fusewright.runtime.overrides.Override": "remove __enter__",
    "fusewright.runtime.collectives.Issued": "op ranks bytes",
    "fusewright.distributed.SharedOutput": "__init__",
    "fusewright.distributed.TensorParallelLinear": "__init__ forward",
    "fusewright.moe.ExpertParallelMoE": "__init__ forward load_full_state_dict",
    "fusewright.nvfuser.FusionDefinition": """
        __init__ define_tensor from_pytorch define_scalar define_constant define_vector add_output
        execute manual_execute validate manual_validate validate_definition program
        repro_script_for last_repro_script fusion fec id profile debug_output fusion_ir
        last_cuda_code cuda_code_for last_scheduled_fusion_ir scheduled_fusion_ir_for segment
        getReproString""",
    "fusewright.nvfuser.TensorView": """
        ndim shape size dtype axis domain has_root get_root_domain get_logical_domain
        get_loop_domain split inner_split outer_split merge reorder rfactor cache_before cache_after
        set_memory_type set_allocation_domain set_device_mesh""",
    "fusewright.nvfuser.IterDomain": "extent is_reduction parallelize",
    "fusewright.nvfuser.FusionExecutorCache": """
        execute fusion is_compiled get_cuda_kernel get_scheduled_ir get_most_recent_scheduled_ir
        get_output_shardings""",
    "fusewright.nvfuser.KernelExecutor": "compile run is_compiled",
    "fusewright.nvfuser.LRUCache": "__init__ cache_compile num_fusions stats",
}
"""Of the classes that users are handed, only the members are public, and not the module path."""


def parameters(function):
    """The signature without annotations, which name internal types."""
    signature = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return re.sub(r"<([\w.]+): \w+>", r"\1", str(inspect.Signature(bare)))


def describe(name, value):
    if isinstance(value, enum.EnumType):
        return f"{name}: {' '.join(value.__members__)}"
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"{name}: {value.__base__.__name__}"
    return name + parameters(value) if callable(value) and not inspect.isclass(value) else name


def surface():
    lines = []
    for module in map(importlib.import_module, OWN_MODULES + NVFUSER_MODULES):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if module is nvfuser.ops:  # Some are behind a function that accepts older forms too.
                value = OPS.get(name, value)
            lines.append(describe(f"{module.__name__}.{name}", value))
    pool = importlib.import_module("fusewright.cpu.allocation")
    lines.append(describe(f"{pool.__name__}.release_memory", pool.release_memory))
    for path, names in MEMBERS.items():
        module, _, title = path.rpartition(".")
        kind = getattr(importlib.import_module(module), title)
        fields = (
            {x.name for x in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
        )
        for name in names.split():
            member = None if name in fields else getattr(kind, name)
            lines.append(describe(f"{title}.{name}", member))
    return lines


def test_signatures_are_the_pinned_ones():
    assert surface() == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("module", OWN_MODULES)
def test_the_page_lists_every_exported_name(module):
    names = importlib.import_module(module).__all__
    assert [name for name in names if not re.search(rf"`{name}[`(]", PAGE)] == []


def test_the_page_gives_the_real_signatures():
    shown = dict(re.findall(r"^\| `(\w+)(\(.*?\))` \|", PAGE, re.M))
    functions = {x: getattr(fusewright, x) for x in fusewright.__all__ if x.islower()}
    assert shown == {name: parameters(function) for name, function in functions.items()}


def test_the_page_lists_every_environment_variable():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    read = set(re.findall(r'"(FUSEWRIGHT_[A-Z_]+)"', source))
    assert read == set(re.findall(r"^\| `(FUSEWRIGHT_\w+)`", PAGE, re.M))


if __name__ == "__main__":
    print("\n".join(surface()))
