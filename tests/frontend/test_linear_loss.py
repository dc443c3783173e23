"""A linear layer with its cross-entropy runs in chunks, and gives what eager gives."""

import dataclasses
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from frontend.checking import compiled, normal, slow_on_the_cpu
from frontend.test_cuda_graphs import replays  # noqa: F401
from frontend.test_graph_cache import start  # noqa: F401
from host_cuda import SMALL_AMPERE, SMALL_HOPPER, HostCuda
from torch.utils.checkpoint import checkpoint

import fusewright
from benchmarks import loss as benchmark
from benchmarks.accuracy import assert_accurate, float64_reference
from fusewright.errors import DivergenceError
from fusewright.frontend.linear_loss import function, loop, matching
from fusewright.frontend.linear_loss.chunk import LogitStep, LossChunk
from fusewright.ops import elementwise
from fusewright.runtime.backends import backend_for
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.instructions import AllocateBuffer, CallLibrary

OPERATOR = "fusewright.linear_cross_entropy.default"
BATCH, LENGTH, WIDTH, CLASSES = 3, 101, 24, 203
bfloat16, float16, float32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def chunks(monkeypatch):
    """Makes small logits count as large. Gives the rows of each chunk that has run."""
    monkeypatch.setattr(matching, "FEWEST_SAVED_BYTES", -(1 << 40))
    monkeypatch.setattr(loop, "most_rows", lambda *_: 128)
    seen, executable = [], loop._executable

    def counted(chunk):
        def run(arguments):
            seen.append(len(arguments[0]))
            return executable(chunk)(arguments)

        return run

    monkeypatch.setattr(loop, "_executable", counted)
    return seen


def head(device, dtype=float32, length=LENGTH, classes=CLASSES):
    x = normal(BATCH, length, WIDTH, device=device, dtype=dtype)
    weight = normal(classes, WIDTH, device=device, dtype=dtype) / 2
    labels = torch.randint(classes, (BATCH, length), device=device)
    labels[:, 1::7] = -100
    return x, weight, normal(classes, device=device, dtype=dtype), labels


def step(loss, *inputs, incoming=-2.7, frozen=()):
    """The function's results, and the gradients of the first."""
    inputs = [
        x.detach().clone().requires_grad_(x.is_floating_point() and position not in frozen)
        for position, x in enumerate(inputs)
    ]
    results = loss(*inputs)
    value = results[0] if isinstance(results, tuple) else results
    if not value.requires_grad:
        return results
    leaves = [x for x in inputs if x.requires_grad]
    return results, torch.autograd.grad(value * incoming, leaves, allow_unused=True)


def assert_trains_alike(ours, loss, inputs, **options):
    eager = partial(step, loss, **options)
    actual = step(ours, *inputs, **options)
    assert_accurate(actual, eager(*inputs), float64_reference(eager, inputs))


def check(loss, inputs, *, is_chunked=True, dynamic=False, **options):
    ours, report = compiled(loss, dynamic=dynamic)
    assert_trains_alike(ours, loss, inputs, **options)
    calls = [call.op for call in report.library_calls]
    assert (calls == [OPERATOR]) if is_chunked else (OPERATOR not in calls)
    assert not report.fallbacks
    return report


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def plain(x, weight, bias, labels):
    return flat(F.linear(x, weight, bias).float(), labels)


def shifted_capped_and_smoothed(x, weight, bias, labels):
    logits = (torch.tanh(F.linear(x, weight, bias) / 6.0) * 6.0).float()
    return flat(logits[..., :-1, :].contiguous(), labels[..., 1:], label_smoothing=0.1)


def padded_labels_and_a_sum(x, weight, bias, labels):
    logits = F.linear(x, weight).float()
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:]
    return flat(logits, labels, reduction="sum") / (labels >= 0).sum()


def no_upcast(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels.flatten())


def classes_in_the_middle(x, weight, bias, labels):
    return F.cross_entropy((0.3 * F.linear(x, weight).float()).transpose(1, 2), labels)


def matmul_and_bias(x, weight, bias, labels):
    return flat((x @ weight.T + bias).to(float32)[:, 2:], labels[:, 2:])


def transposed_weight(x, weight, bias, labels):
    return flat((x @ weight.T.contiguous()).float(), labels)


def an_ignored_class(x, weight, bias, labels):
    criterion = torch.nn.CrossEntropyLoss(ignore_index=0)
    logits = F.linear(x, weight, bias=bias).float()
    logits /= 0.7
    return criterion(logits.view(-1, len(weight)), labels.clamp(min=0).view(-1))


def tied(x, weight, bias, labels):
    return flat(F.linear(x + F.embedding(labels.abs() % 50, weight), weight).float(), labels)


def writes_before_the_loss(x, weight, bias, labels):
    bias = bias * 2
    logits = F.linear(x, weight, bias)
    bias.zero_()
    labels[:, :5] = -100
    return flat(logits.float(), labels)


SPELLINGS = [
    plain,
    shifted_capped_and_smoothed,
    padded_labels_and_a_sum,
    no_upcast,
    classes_in_the_middle,
    matmul_and_bias,
    transposed_weight,
    an_ignored_class,
    tied,
    writes_before_the_loss,
]


def test_a_loss_runs_in_chunks(device, chunks):
    check(shifted_capped_and_smoothed, head(device))
    assert chunks == [128, 128, 44]


@slow_on_the_cpu
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("loss", SPELLINGS)
def test_spellings(device, chunks, loss, dtype):
    check(loss, head(device, dtype))
    assert len(chunks) == 3


@slow_on_the_cpu
def test_float64(device, chunks):
    check(no_upcast, head(device, torch.float64))


@slow_on_the_cpu
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast(device, chunks, dtype, is_inside):
    def autocast(loss):
        def wrapped(*inputs):
            with torch.autocast(device.type, dtype, enabled=inputs[0].dtype is float32):
                return loss(*inputs)

        return wrapped

    ours = compiled(autocast(no_upcast))[0] if is_inside else autocast(compiled(no_upcast)[0])
    assert_trains_alike(ours, autocast(no_upcast), head(device), incoming=1024.0)
    assert len(chunks) == 3


@slow_on_the_cpu
def test_float16_keeps_small_probabilities_for_a_loss_scale(device, chunks):
    x, weight, bias, labels = head(device, float16)
    bias = torch.where(torch.arange(CLASSES, device=device) < 100, 0, -17).to(float16)
    inputs = x / 8, weight, bias, labels.clamp(max=99)

    def of_rare_classes(loss, *inputs):
        return step(loss, *inputs, incoming=2.0**20)[1][1][100:]

    eager = of_rare_classes(plain, *inputs)
    assert eager.abs().max() > 0
    exact = float64_reference(partial(of_rare_classes, plain), inputs)
    assert_accurate(of_rare_classes(compiled(plain)[0], *inputs), eager, exact)
    assert chunks


@slow_on_the_cpu
@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2), (0, 1), (0, 1, 2)], ids=str)
def test_only_wanted_gradients_are_computed(device, chunks, monkeypatch, frozen):
    products, multiply = [], loop._multiply_into
    monkeypatch.setattr(
        loop, "_multiply_into", lambda *args, **named: products.append(multiply(*args, **named))
    )
    check(plain, head(device, bfloat16), frozen=frozen)
    assert len(products) == len(chunks) * len({0, 1} - {*frozen})


@slow_on_the_cpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, chunks, monkeypatch, mode):
    monkeypatch.delattr(loop, "_multiply_into")
    with mode():
        check(plain, head(device))


@slow_on_the_cpu
def test_backward_twice(device, chunks):
    x, weight, bias, labels = head(device)
    value = compiled(plain)[0](x, weight.requires_grad_(), bias, labels)
    first, second = (torch.autograd.grad(value, weight, retain_graph=True)[0] for _ in range(2))
    assert chunks
    assert torch.equal(first, second)


def test_symbolic_rows_and_bad_labels(device, chunks):
    ours, report = compiled(plain, dynamic=True)
    for length in (LENGTH, 2, 43):
        assert_trains_alike(ours, plain, head(device, length=length))
    assert chunks == [128, 128, 47, 6, 128, 1]
    assert len(report.runs) == 2  # One forward and one backward plan.
    *floats, labels = head(device)
    assert_trains_alike(ours, plain, (*floats, torch.full_like(labels, -100)))
    # On a GPU a bad label is a device-side assertion, after which the process is of no use.
    for label in (CLASSES, -1) if device.type == "cpu" else ():
        labels[2, 50] = label
        with pytest.raises(IndexError, match=f"label {label} is out of range for {CLASSES}") as bad:
            step(ours, *floats, labels)
        assert __file__ in bad.value.__notes__[0]


def test_the_report_counts_the_products_of_a_chunked_loss(chunks):
    x, weight, bias, labels = head("cpu")
    report = fusewright.explain(plain, x, weight.requires_grad_(), bias, labels)
    assert sum(x.flops for x in report.steps) == 2 * 2 * BATCH * LENGTH * WIDTH * CLASSES
    assert [call.op for call in report.library_calls] == [OPERATOR]


@slow_on_the_cpu
@pytest.mark.parametrize("loss", [padded_labels_and_a_sum, shifted_capped_and_smoothed])
def test_all_labels_ignored(device, chunks, loss):
    *floats, labels = head(device)
    check(loss, (*floats, torch.full_like(labels, -100)))


@slow_on_the_cpu
def test_symbolic_shift_and_factor(device, chunks):
    def scaled(x, weight, bias, labels, factor):
        return flat((F.linear(x, weight) * factor)[:, :-1].float(), labels[:, 1:])

    ours, report = compiled(scaled, dynamic=True)
    for length, factor in ((LENGTH, 0.3), (60, 1.7)):
        both = (partial(f, factor=factor) for f in (ours, scaled))
        assert_trains_alike(*both, head(device, length=length))
    assert chunks == [128, 128, 44, 128, 49]
    assert len(report.runs) == 2


@slow_on_the_cpu
def test_options_that_a_module_holds_under_symbolic_sizes(device, chunks):
    criterion = torch.nn.CrossEntropyLoss(ignore_index=-100, label_smoothing=0.2)

    def loss(x, weight, bias, labels):
        logits = F.linear(x, weight, bias)
        batch, length, classes = logits.shape
        return criterion(logits.view(batch * length, classes), labels.view(-1))

    check(loss, head(device), dynamic=True)


@slow_on_the_cpu
def test_two_losses_in_one_graph(device, chunks):
    def loss(x, weight, bias, labels):
        ahead = plain(x[:, :-2], weight, bias, labels[:, 2:])
        return plain(x, weight, bias, labels) + 0.3 * ahead

    assert_trains_alike(compiled(loss)[0], loss, head(device))
    assert sum(chunks) == BATCH * (2 * LENGTH - 2)


@slow_on_the_cpu
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_special_values_in_the_bias(device, chunks, special):
    x, weight, bias, labels = head(device)
    bias[-1] = special
    check(plain, (x, weight, bias, labels.clamp(max=CLASSES - 2)))


def returns_the_logits(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return flat(logits.float(), labels), logits


def reads_the_logits(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return flat(logits, labels) + logits.logsumexp(-1).square().mean()


def writes_the_logits(x, weight, bias, labels):
    logits = F.linear(x, weight)
    logits[..., 3] = 0
    return flat(logits, labels)


def scales_without_gradient(x, weight, bias, labels):
    logits = F.linear(x, weight)
    with torch.no_grad():
        logits *= 2
    return flat(logits, labels)


def weighs_classes(x, weight, bias, labels):
    return flat(F.linear(x, weight), labels, weight=bias.detach().abs())


def weighs_rows(x, weight, bias, labels):
    return (flat(F.linear(x, weight), labels, reduction="none") * x[..., 0].flatten()).mean()


def cuts_classes(x, weight, bias, labels):
    return flat(F.linear(x, weight)[..., 1:], labels.clamp(max=9))


def regroups_classes(x, weight, bias, labels):
    logits = F.linear(x, weight).view(-1, 7, CLASSES // 7)
    return flat(logits, labels.clamp(max=9).repeat(1, 7))


def classes_are_positions(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight), labels.clamp(max=9)[:, :1].expand(-1, CLASSES))


def learns_the_scale(x, weight, bias, labels):
    return flat(F.linear(x, weight) * bias[0], labels)


def checkpoints(x, weight, bias, labels):
    return checkpoint(plain, x, weight, bias, labels, use_reentrant=False)


def maps(x, weight, bias, labels):
    return torch.vmap(lambda rows, y: F.cross_entropy(F.linear(rows, weight), y))(x, labels).sum()


def test_logits_that_are_returned_are_left_whole(device, chunks):
    check(returns_the_logits, head(device), is_chunked=False)


@slow_on_the_cpu
@pytest.mark.parametrize(
    "loss",
    [
        reads_the_logits,
        writes_the_logits,
        scales_without_gradient,
        weighs_classes,
        weighs_rows,
        cuts_classes,
        regroups_classes,
        classes_are_positions,
        learns_the_scale,
        checkpoints,
        maps,
    ],
)
def test_other_losses_are_left_whole(device, chunks, loss):
    check(loss, head(device), is_chunked=False)


@pytest.mark.parametrize(
    ("rows", "width", "classes", "is_chunked"),
    [
        (8192, 64, 32000, True),
        (1024, 64, 32000, False),
        (8192, 64, 1000, False),
        (4096, 4096, 32000, False),
    ],
)
def test_only_large_logits_are_chunked(rows, width, classes, is_chunked):
    def backend(module, _):
        matching.chunk_linear_losses(module)
        found.append(any(node.target is function.chunked_loss for node in module.graph.nodes))
        return lambda *_: [None]

    found = []
    x, weight = (torch.empty(n, width, requires_grad=True) for n in (rows, classes))
    torch.compiler.reset()
    labels = torch.empty(rows, dtype=torch.int64)
    torch.compile(plain, backend=backend, dynamic=False)(x, weight, None, labels)
    assert found == [is_chunked]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
@pytest.mark.parametrize(
    ("loss", "length", "classes"),
    [(shifted_capped_and_smoothed, 2100, 50257), (plain, 1700, 128256)],
)
def test_a_real_vocabulary_on_a_gpu(dtype, loss, length, classes):
    check(loss, head("cuda", dtype, length=length, classes=classes), incoming=1024.0)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [SMALL_HOPPER, SMALL_AMPERE], ids=["hopper", "ampere"])
@pytest.mark.parametrize("loss", [plain, shifted_capped_and_smoothed, matmul_and_bias])
def test_the_kernels_of_a_gpu_on_padded_classes(chunks, monkeypatch, machine, loss):
    backend = HostCuda(machine)
    monkeypatch.setattr(function, "backend_for", lambda _: backend)
    monkeypatch.setattr(loop, "compile_graph", partial(compile_graph, backends=lambda _: backend))
    check(loss, head("cpu", bfloat16, length=50, classes=1001 + machine.capability // 10 * 8))


@pytest.mark.slow
def test_a_processor_with_bfloat16_products(chunks, monkeypatch):
    backend = backend_for(torch.device("cpu"))
    native = dataclasses.replace(backend.target, slow_products=frozenset())
    monkeypatch.setattr(backend, "target", native)
    check(plain, head("cpu", bfloat16, length=700, classes=77))


@pytest.mark.slow
@pytest.mark.parametrize("classes", [50257, 128256])
@pytest.mark.parametrize("is_elaborate", [False, True])
def test_a_gpu_writes_the_gradient_over_the_logits(classes, is_elaborate):
    capping = LogitStep("div", bfloat16), LogitStep("tanh", bfloat16), LogitStep("mul", bfloat16)
    steps = (*capping * is_elaborate, LogitStep("cast", float32))
    shape, bias = (classes + -classes % 8, 2048), bfloat16 if is_elaborate else None
    options = steps, 0.1 * is_elaborate, True, is_elaborate
    chunk = LossChunk(
        torch.device("cpu"), bfloat16, 4096, shape, (2048, 1), classes, bias, *options
    )
    backend = HostCuda(SMALL_HOPPER)
    plan = compile_graph(chunk.graph(), lambda _: backend)
    products = [x.op.name for x in plan.steps if isinstance(x, CallLibrary)]
    matrices = [x for x in plan.instructions if isinstance(x, AllocateBuffer) and x.type.rank > 1]
    # The only matrix is the product's, whether the library or a tiled kernel makes it.
    assert (products, len(matrices)) in [(["linear"], 0), ([], 1)]


@slow_on_the_cpu
def test_the_weight_is_not_copied(device, chunks):
    x, weight, bias, labels = head(device, classes=4000)
    report = check(plain, (x, weight, bias, labels), frozen=(1,))
    assert sum(kernel.bytes_moved for kernel in report.kernels) < weight.nbytes


@slow_on_the_cpu
def test_the_graph_cache(device, chunks, start):  # noqa: F811
    for traces in (1, 0):
        ours, work = start(shifted_capped_and_smoothed)
        assert_trains_alike(ours, shifted_capped_and_smoothed, head(device))
        assert work.traces == traces
    assert len(chunks) == 6


@slow_on_the_cpu
def test_cuda_graphs(device, chunks, replays):  # noqa: F811
    torch.compiler.reset()
    ours = torch.compile(plain, backend="fusewright", mode="reduce-overhead")
    x, weight, bias, _ = head(device, bfloat16)
    for scale in range(1, 5):
        assert_trains_alike(ours, plain, (x * scale, weight, bias, head(device)[3]))
    assert chunks
    assert replays


@slow_on_the_cpu
def test_the_check_looks_inside_a_chunk(device, chunks, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    check(shifted_capped_and_smoothed, head(device, bfloat16, classes=111))

    def with_a_fault(graph):
        with monkeypatch.context() as patch:
            patch.setattr(elementwise, "log", elementwise.sqrt)
            return compile_graph(built[-1].graph())

    built, graph = [], LossChunk.graph
    monkeypatch.setattr(LossChunk, "graph", lambda self: built.append(self) or graph(self))
    monkeypatch.setattr(loop, "compile_graph", with_a_fault)
    with pytest.raises(DivergenceError):
        step(compiled(plain)[0], *head(device, classes=112))


@slow_on_the_cpu
@pytest.mark.parametrize("seed", range(6))
def test_random_sizes(device, chunks, seed):
    draw = random.Random(seed)
    loss, dtype = draw.choice(SPELLINGS[:3]), draw.choice([float32, bfloat16, float16])
    inputs = head(device, dtype, length=draw.randint(3, 200), classes=draw.randint(2, 3000))
    check(loss, inputs, dynamic=draw.random() < 0.5, incoming=draw.uniform(100, 1000))


@slow_on_the_cpu
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GPT2"])
def test_a_hugging_face_model_that_returns_only_its_loss(device, chunks, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    if family != "GPT2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
    config = getattr(transformers, f"{family}Config")(vocab_size=CLASSES, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    model.loss_type = "ForCausalLM"  # GPT-2 otherwise logs a warning, which breaks the graph.
    tokens = torch.randint(CLASSES, (BATCH, LENGTH), device=device)

    def loss(model, tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    def trained(loss):
        value = loss(model, tokens)
        return value, torch.autograd.grad(value, model.get_output_embeddings().weight)

    actual, eager = trained(compiled(loss, dynamic=family == "Gemma2")[0]), trained(loss)
    assert chunks == [128, 128, 47]
    model.double()
    assert_accurate(actual, eager, float64_reference(lambda: trained(loss), ()))


@pytest.mark.slow
@pytest.mark.parametrize("name", benchmark.CASES)
def test_the_benchmark_runs(chunks, monkeypatch, name):
    monkeypatch.setitem(benchmark.CASES[name][1], "cpu", (300, 16, 99))
    monkeypatch.setattr(benchmark, "REFERENCE_ROWS", 70)
    arguments = ["--device", "cpu", "--no-inductor", "--filter", name]
    assert benchmark.main(arguments) == 0
    monkeypatch.setattr(function, "gradient_gain", lambda _: 1.001)
    assert benchmark.main(arguments) == 1
