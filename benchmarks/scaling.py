"""Compile time and memory as a graph grows. Both should be about linear in its size.

Each size is compiled for the CPU in a new process with an empty cache, then run and checked.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from fusewright import ops
from fusewright.ir.graph import Graph, Mutation, Value
from fusewright.ops import elementwise
from fusewright.ops.reference import run_reference
from fusewright.runtime.driver import compile_graph


def tensors(count: int) -> tuple[Value, ...]:
    cpu = torch.device("cpu")
    return tuple(ops.tensor_input(f"x{i}", (6, 10), torch.int32, cpu) for i in range(count))


def chain(count: int) -> Graph:
    x, a, b = inputs = tensors(3)
    for i in range(count):
        x = (elementwise.add, elementwise.bitwise_xor, elementwise.sub)[i % 3](x, (a, b)[i % 2])
    return Graph(inputs, (x,))


def chain_of_reductions(count: int) -> Graph:
    (x,) = inputs = tensors(1)
    for i in range(count):
        x = x - ops.restore(ops.reduce("max", x, [i % 2]), [i % 2], x.shape)
    return Graph(inputs, (x,))


def chain_of_shuffles(count: int) -> Graph:
    """Each reshape needs a division, on an index that the one before has divided."""
    (x,) = inputs = tensors(1)
    for _ in range(count):
        x = ops.reshape(ops.permute(x, [1, 0]), x.shape)
    return Graph(inputs, (ops.materialize(x, private=True),))


def cat(count: int) -> Graph:
    inputs = tensors(count)
    return Graph(inputs, (ops.concatenate(inputs, 0),))


def cat_and_split(count: int) -> Graph:
    inputs = tensors(count)
    whole = ops.concatenate(inputs, 0)
    return Graph(inputs, tuple(-ops.narrow(whole, 0, 6 * i, 6) for i in range(count)))


def updates(count: int) -> Graph:
    step, *targets = inputs = tensors(count + 1)
    return Graph(inputs, (), tuple(Mutation(x, x + step) for x in targets))


CASES: dict[str, tuple[Callable[[int], Graph], int]] = {
    build.__name__: (build, largest)
    for build, largest in [
        (chain, 100_000),
        (chain_of_reductions, 4000),
        (chain_of_shuffles, 4000),
        (cat, 2000),
        (cat_and_split, 2000),
        (updates, 2000),
    ]
}


def measure(name: str, count: int) -> tuple[float, float]:
    """The processor seconds of the compile, and the MiB by which it raises the peak memory."""
    build = CASES[name][0]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSEWRIGHT_CACHE_DIR"] = folder
        compile_graph(cat(2))  # Loads LLVM.
        graph, peak, start = build(count), _peak_mib(), time.process_time()
        plan = compile_graph(graph)
        run = plan.run
        seconds, memory = time.process_time() - start, _peak_mib() - peak
    arguments = [torch.randint(100, (6, 10), dtype=torch.int32) for _ in graph.inputs]
    copies = [x.clone() for x in arguments]
    expected = run_reference(graph, copies)
    torch.testing.assert_close([*run(*arguments), *arguments], [*expected, *copies])
    return seconds, memory


def _peak_mib() -> float:
    unit = 1 << (20 if sys.platform == "darwin" else 10)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="all by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    options = parser.parse_args(arguments)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    print(f"{'case':<22}{'size':>8}{'seconds':>9}{'ms each':>9}{'MiB':>8}{'KiB each':>10}")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in options.case or CASES:
            for share in (0.25, 0.5, 1):
                count = max(round(CASES[name][1] * options.scale * share), 1)
                seconds, memory = pool.submit(measure, name, count).result()
                figures = f"{seconds:>9.2f}{seconds / count * 1e3:>9.3f}{memory:>8.0f}"
                print(f"{name:<22}{count:>8}{figures}{memory / count * 1024:>10.1f}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
