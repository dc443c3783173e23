"""Checks the lowerings on PyTorch's own OpInfo samples.

Importing `torch.testing._internal` changes global settings, so this is a program of its own:

    python tests/aten/opinfo_check.py                    # every sample
    python tests/aten/opinfo_check.py --jobs 16          # the same, in 16 processes
    python tests/aten/opinfo_check.py --sample 40 --seed 1

Each sample runs eagerly, forward and backward. Every ATen call that it makes to an op that we
lower is then compiled alone and compared with eager. `--whole` compiles the sample itself with
`torch.compile` instead. The calls that eager refuses, from OpInfo's error inputs and unsupported
dtypes, must be refused by `trace`, or with `--whole` by `torch.compile`.
"""

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import random
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal import common_methods_invocations as database
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

sys.path.extend(map(str, Path(__file__).parents[1:3]))

from aten.extra_samples import extra_calls

import fusewright
from benchmarks.accuracy import assert_accurate, find_fault, float64_reference
from fusewright.aten import validity
from fusewright.aten.importer import import_graph
from fusewright.aten.lowerings import LOWERINGS
from fusewright.ir.dtypes import KERNEL_DTYPES
from fusewright.runtime.driver import compile_graph
from fuzz.jitter import is_ill_conditioned

aten = torch.ops.aten
DTYPES = ("float32", "bfloat16", "int64")
NO_REDUCTION = 0
ONLY_FROM_TRACE = (
    "fusewright.resize.default",
    "fusewright.max_pool.default",
    "fusewright.max_pool_backward.default",
    "aten.linear.default",
    "aten.scaled_dot_product_attention.default",
)
CUDA_ONLY = (
    "aten.cudnn_grid_sampler.default",
    "aten.cudnn_grid_sampler_backward.default",
    "aten._fused_rms_norm.default",
    "aten._fused_rms_norm_backward.default",
)
FUNCTIONAL_FORMS = {
    aten._native_batch_norm_legit.default: aten._native_batch_norm_legit_functional.default,
    aten.copy_.default: aten.copy.default,
    aten.fill_.Scalar: aten.fill.Scalar,
    aten.fill_.Tensor: aten.fill.Tensor,
    aten.zero_.default: aten.zero.default,
    aten.index_put_.default: aten.index_put.default,
}
"""What functionalisation turns these into, since eager code never calls the latter."""
SEEN = set()
"""The calls that this process has checked, by op, layouts and attributes."""


class IllConditioned(Exception):
    """A result misses the rule, and so does eager's when its roundings are jittered."""


def same_layout(x):
    """A copy with the same strides and offset, in a copy of the whole storage."""
    x = x.detach()
    if x.layout is not torch.strided or x._is_zerotensor() or x.is_conj() or x.is_neg():
        return x.clone()
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


class LoweredCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        functional = FUNCTIONAL_FORMS.get(op, op)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if str(functional) in LOWERINGS and all(x.layout is torch.strided for x in tensors):
            self.calls.append(
                (functional, *tree_map_only(torch.Tensor, same_layout, (args, kwargs or {})))
            )
        return op(*args, **(kwargs or {}))


def as_function(op, args, kwargs):
    """The call as a function of its tensors, and those tensors."""
    leaves, spec = tree_flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        filled = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        args, kwargs = tree_unflatten(filled, spec)
        return [x for x in tree_leaves(op(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    return function, [leaves[place] for place in places]


def describe(op, args, kwargs):
    def brief(x):
        return f"{x.dtype}{list(x.shape)}:{list(x.stride())}"

    return f"{op}{tree_map_only(torch.Tensor, brief, (args, kwargs))}".replace("torch.", "")


def run(function, tensors):
    torch.manual_seed(0)
    return function(*map(same_layout, tensors))


def kinds(tensors):
    return [(x.shape, x.dtype) for x in tensors]


def compare(name, actual, function, tensors):
    eager = run(function, tensors)
    if "empty" in name:
        assert kinds(actual) == kinds(eager)
        return
    if "_embedding_bag" in name and len(eager) == 4 and not eager[1].numel():
        # PyTorch's kernel leaves out the bag of each index in some calls that are traced with it.
        actual = [actual[0], actual[1][:0], *actual[2:]]
    try:
        torch.manual_seed(0)
        reference = float64_reference(function, tensors)
    except RuntimeError:  # The op takes no float64.
        reference = eager
    # An op that reads its operand's memory, not its elements, has no meaning on a wider copy.
    reads_memory = "as_strided" in name or ".dtype" in name or "_reshape_alias" in name
    if reads_memory or [x.shape for x in reference] != [x.shape for x in eager]:
        reference = eager
    try:
        assert_accurate(actual, eager, reference)
    except AssertionError as fault:
        if kinds(actual) == kinds(eager) and all(
            is_ill_conditioned(lambda i=i: run(function, tensors)[i], *results)
            for i, results in enumerate(zip(actual, eager, reference, strict=True))
            if find_fault(*results)
        ):
            raise IllConditioned(fault) from None
        raise


def divides_by_zero(function, tensors):
    """Whether integers are divided by zero: an error on the CPU, and unspecified on a GPU."""
    if any(x.is_floating_point() for x in tensors):
        return False
    try:
        function(*(x.cpu().clone() for x in tensors))
    except Exception as error:
        return "ZeroDivisionError" in str(error)
    return False


def leaves_weight_unwritten(op, args):
    """Whether eager returns uninitialised memory as the total weight of an unreduced loss."""
    return op is aten.nll_loss2d_forward.default and args[0].is_cuda and args[3] == NO_REDUCTION


def check_call(op, args, kwargs, dynamic):
    function, tensors = as_function(op, args, kwargs)
    if any(x.is_cuda for x in tensors) and divides_by_zero(function, tensors):
        return False
    try:
        module = make_fx(function, tracing_mode="symbolic" if dynamic else "fake")(*tensors)
    except Exception:  # PyTorch cannot trace it, so it never reaches a backend.
        return False
    imported = import_graph(module)
    # Eager has run this call, so it must not be taken for an invalid one at any size.
    for limit in (validity.SMALL, 0):
        with mock.patch.object(validity, "SMALL", limit):
            lowered = (node for node in module.graph.nodes if str(node.target) in LOWERINGS)
            assert not (refusals := [*filter(None, map(validity.eager_refusal, lowered))]), refusals
    plan = compile_graph(imported.graph)
    actual = imported.results(run(plan.run, tensors))
    traced = [node.meta["val"] for node in module.graph.output_node().args[0]]
    for ours, theirs in zip(actual, traced, strict=True):
        if all(isinstance(size, int) for size in (*theirs.shape, *theirs.stride())):
            assert not ours.numel() or ours.stride() == theirs.stride(), "the strides differ"
    # Tracing and eager can disagree on the statistics that a batch norm saves.
    saves_others = "batch_norm" in str(op) and kinds(actual) != kinds(run(function, tensors))
    if saves_others or leaves_weight_unwritten(op, args):
        compare(str(op), actual[:1], lambda *given: function(*given)[:1], tensors)
    else:
        compare(str(op), actual, function, tensors)
    return True


def check_whole(info, sample, dynamic):
    function, tensors = as_function(info.op, (sample.input, *sample.args), sample.kwargs)
    try:
        torch._dynamo.reset()
        expected = torch.compile(function, backend="aot_eager", dynamic=dynamic, fullgraph=True)(
            *map(same_layout, tensors)
        )
        torch.testing.assert_close(
            expected, function(*map(same_layout, tensors)), equal_nan=True, rtol=0, atol=0
        )
    except Exception:  # Random, or PyTorch's tracing does not keep its meaning.
        return False
    torch._dynamo.reset()
    compiled = torch.compile(
        function,
        backend="fusewright",
        dynamic=dynamic,
        fullgraph=True,
        options={"fuse_random": False},
    )
    actual = compiled(*map(same_layout, tensors))
    compare(info.name, actual, function, tensors)
    return True


def check_refused(info, sample, whole, dynamic):
    function, tensors = as_function(info.op, (sample.input, *sample.args), sample.kwargs)
    # Tracing turns `out=` into a copy, which takes any dtype and any overlap.
    if "out" in sample.kwargs or any(x.layout is not torch.strided for x in tensors):
        return False
    # With no tensor, Dynamo computes the result itself and never calls a backend.
    if not (tensors and error_of(function, tensors)):
        return False

    def ours(*given):
        if not whole:
            return fusewright.trace(function, *given, dynamic=dynamic)(*given)
        torch._dynamo.reset()
        return torch.compile(function, backend="fusewright", dynamic=dynamic)(*given)

    error = error_of(ours, tensors)
    assert error, f"returns a value, where eager raises {error_of(function, tensors)!r}"
    for cause in (error, error.__cause__, getattr(error, "inner_exception", None)):
        assert not isinstance(cause, fusewright.CompilerError), cause
    return True


def error_of(function, tensors):
    try:
        function(*copy.deepcopy([x.detach() for x in tensors]))
    except Exception as error:
        return error
    return None


def invalid_samples_of(info, options, rng):
    """OpInfo's error inputs, and the largest of a few samples in each unsupported dtype."""
    samples = []
    if info.error_inputs_func and options.device == "cpu":  # Some end in a device-side assertion.
        samples += [error.sample_input for error in info.error_inputs(options.device)]
    for dtype in sorted(KERNEL_DTYPES - set(info.supported_dtypes(options.device)), key=str):
        with contextlib.suppress(Exception):  # The samples cannot always be made in that dtype.
            first = itertools.islice(info.sample_inputs(options.device, dtype), 4)
            samples.append(max(first, key=lambda x: tree_leaves(x.input)[0].numel()))
    return rng.sample(samples, min(options.limit or len(samples), len(samples)))


def samples_of(info, dtype, device, limit, rng):
    differentiable = dtype.is_floating_point and dtype in info.supported_backward_dtypes(device)
    torch.manual_seed(0)
    samples = list(
        info.sample_inputs(device, dtype, requires_grad=differentiable and info.supports_autograd)
    )
    for sample in rng.sample(samples, min(limit or len(samples), len(samples))):
        yield sample
        yield sample.noncontiguous()


def calls_of(info, sample):
    with LoweredCalls() as recorder:
        try:
            results = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
            outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
            torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])
        except Exception:  # The calls up to one that eager refuses are still good samples.
            del recorder.calls[-1:]
    return recorder.calls


@cache
def all_infos():
    names = ("unary", "binary", "pointwise", "reduce", "other")
    foreach = [info for name in names for info in getattr(database, f"foreach_{name}_op_db")]
    infos = [*database.op_db, *foreach]
    return [info for info in infos if info.op is not None and "sparse" not in info.name]


def checks_of(position, options):
    """The label, function and arguments of each check for one OpInfo. None is the extra samples."""
    info = None if position is None else all_infos()[position]
    rng = random.Random(f"{options.seed} {position}")
    for dtype in (getattr(torch, name) for name in options.dtypes if not options.invalid):
        if info is None:
            for call in extra_calls(dtype, options.device):
                if re.search(options.match, str(call[0])):
                    yield describe(*call), check_call, call
        elif dtype in info.supported_dtypes(options.device):
            for sample in samples_of(info, dtype, options.device, options.limit, rng):
                if options.whole:
                    label = describe(info.name, (sample.input, *sample.args), sample.kwargs)
                    yield label, torch.no_grad()(check_whole), (info, sample)
                    continue
                for call in calls_of(info, sample):
                    if (label := describe(*call)) not in SEEN:
                        SEEN.add(label)
                        yield label, check_call, call
    for sample in invalid_samples_of(info, options, rng) if info else ():
        label = describe(info.name, (sample.input, *sample.args), sample.kwargs)
        yield label, check_refused, (info, sample, options.whole)


def check_info(position, options):
    """How many checks passed and failed, and the ATen ops that they reached."""
    warnings.simplefilter("ignore")
    counts, reached = Counter(), set()
    for label, check, arguments in checks_of(position, options):
        try:
            if not check(*arguments, options.dynamic):
                continue
            counts["passed"] += 1
        except IllConditioned as fault:
            counts["ill-conditioned"] += 1
            print(f"ILL-CONDITIONED {label}: {fault}", flush=True)
        except Exception as fault:
            counts["failed"] += 1
            print(f"FAIL {label}: {type(fault).__name__}: {str(fault)[:400]}", flush=True)
        reached.add(str(arguments[0]))
    return counts, reached


def results_of(positions, options):
    check = partial(check_info, options=options)
    if options.jobs == 1:
        yield from map(check, positions)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(check, positions)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--match", default="", help="only OpInfos whose names match this pattern")
    parser.add_argument("--sample", type=int, help="only this many OpInfos, drawn by the seed")
    parser.add_argument("--limit", type=int, help="at most this many samples for each dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="with symbolic sizes")
    parser.add_argument("--whole", action="store_true", help="through torch.compile")
    parser.add_argument("--invalid", action="store_true", help="only calls that eager refuses")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the work")
    options = parser.parse_args()
    positions = [i for i, info in enumerate(all_infos()) if re.search(options.match, info.name)]
    if options.sample:
        positions = random.Random(options.seed).sample(positions, options.sample)
    positions += [] if options.whole or options.invalid else [None]
    total, covered = Counter(), set()
    for done, (counts, reached) in enumerate(results_of(positions, options), 1):
        total += counts
        covered |= reached
        if done % 25 == 0:
            print(f"{done} of {len(positions)} OpInfos, {total.total()} checks", file=sys.stderr)
    passed, failed = total["passed"], total["failed"]
    print(f"{passed} passed, {failed} failed, {total['ill-conditioned']} ill-conditioned")
    is_partial = any((options.whole, options.invalid, options.match, options.sample, options.limit))
    excused = {*ONLY_FROM_TRACE, *(CUDA_ONLY if options.device == "cpu" else ())}
    missed = set() if is_partial or options.dtypes != DTYPES else set(LOWERINGS) - covered - excused
    if missed:
        print("No sample reached", *sorted(missed))
    return 1 if failed or missed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
