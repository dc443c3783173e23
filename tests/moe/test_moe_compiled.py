import pytest
import torch
from moe import moe_reference as reference

from fusewright import moe
from fusewright.frontend import compiled
from fusewright.moe import operators
from fusewright.runtime.driver import compile_graph


@pytest.fixture
def plans(monkeypatch):
    made = []
    torch._dynamo.reset()
    monkeypatch.setattr(
        compiled, "compile_graph", lambda graph: made.append(compile_graph(graph)) or made[-1]
    )
    return made


def layer(x, logits):
    probs, mask = moe.fused_topk_with_score_function(logits, 2, score_function="sigmoid")
    rows, row_id_map = moe.moe_permute(x * 2, mask, len(x) * 2)
    return (moe.moe_unpermute(rows.sin(), row_id_map, probs, x.shape) + x,)


def eager_layer(x, logits):
    chosen = torch.zeros_like(logits).scatter(1, logits.topk(2).indices, 1) * logits.sigmoid()
    return ((x * 2).sin() * (chosen / chosen.sum(1, keepdim=True)).sum(1, keepdim=True) + x,)


def check_layer(function, device, tokens):
    inputs = [torch.randn(tokens, size, device=device, requires_grad=True) for size in (24, 6)]
    (found,), (wanted,) = function(*inputs), eager_layer(*inputs)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, wanted) for y in (found, wanted)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_our_backend_inlines_every_operator(device, plans, dynamic):
    function = torch.compile(layer, backend="fusewright", fullgraph=True, dynamic=dynamic)
    for tokens in (1100, 301)[: 1 + dynamic]:
        check_layer(function, device, tokens)
    assert len(plans) == 2
    for plan in plans:
        assert not [x for x in plan.describe_sizes({}).calls if "fusewright" in x.op.name]


def test_neighbours_fuse_and_loops_end_at_each_tokens_count(device, plans):
    def combine(rows, row_id_map, probs, residual):
        return moe.moe_unpermute(rows * 2, row_id_map, probs) + residual

    mask = reference.random_mask(50, 64, 100, device)
    rows, probs, residual = (torch.rand(s, device=device) for s in [(100, 24), (50, 64), (50, 24)])
    function = torch.compile(combine, backend="fusewright", fullgraph=True)
    found = function(rows, moe.make_row_id_map(mask), probs, residual)
    reference.assert_close(found, reference.unpermute(rows.double() * 2, probs, mask) + residual)
    (kernel,) = plans[0].describe_sizes({}).kernels
    assert kernel.launches == 1 and "stop(" in kernel.schedule and "atomic" not in kernel.source


def padded_and_sorted(x, probs, mask, ids, sizes, order):
    out, permuted, row_id_map, offsets, _ = moe.moe_permute_and_pad_with_probs(
        x, probs, mask, mask.sum(0), 4
    )
    x = moe.moe_unpermute(out * permuted[:, None], row_id_map, pad_offsets=offsets)
    out, row_id_map = moe.moe_permute(x, ids, 0, map_type="index")
    x = moe.moe_unpermute(out, row_id_map, probs[:, :2], map_type="index")
    return moe.moe_sort_chunks_by_index(x, sizes, order)


@pytest.mark.parametrize(
    "backend", ["fusewright", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_padding_index_maps_and_chunks_in_one_graph(device, plans, backend):
    x, probs = (torch.rand(30, size, device=device, requires_grad=True) for size in (8, 5))
    mask, ids = reference.random_mask(30, 5, 61, device), torch.randint(5, (30, 2), device=device)
    sizes, order = (torch.tensor(v, device=device) for v in ([9, 0, 20], [2, 0, 1]))
    function = torch.compile(padded_and_sorted, backend=backend, fullgraph=True)
    found, wanted = (f(x, probs, mask, ids, sizes, order) for f in (function, padded_and_sorted))
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, probs), x) for y in (found, wanted)))
    if x.is_cpu:  # On a GPU the assertion would end the process's context.
        with pytest.raises(RuntimeError, match="expected split sizes"):
            function(x, probs, mask, ids, sizes + 1, order)


@pytest.mark.slow
def test_inductor(device, plans):
    check_layer(torch.compile(layer, fullgraph=True), device, 300)


@pytest.mark.parametrize("name", ["dispatch", "combine"])
def test_schemas_and_fake_rules(name):
    x, probs = torch.randn(9, 8, requires_grad=True), torch.rand(9, 4, requires_grad=True)
    mask = reference.random_mask(9, 4, 9)
    arguments = {
        "dispatch": (x, mask, probs, None, 12),
        "combine": (x, moe.make_row_id_map(mask), probs, None, False),
    }
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    found = torch.library.opcheck(getattr(operators, name), arguments[name], test_utils=checks)
    assert set(found.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_routing():
    x, logits = (torch.randn(300, size, device="cuda", requires_grad=True) for size in (24, 6))
    ids, sizes = torch.zeros(300, 2, device="cuda").int(), torch.tensor([100, 200], device="cuda")
    order = torch.tensor([1, 0], device="cuda")

    def step():
        (y,) = layer(x, logits)
        by_index, _ = moe.moe_permute(x, ids, 0, map_type="index")
        results = y, by_index, moe.moe_sort_chunks_by_index(x, sizes, order)
        return *(r.detach() for r in results), *torch.autograd.grad(y, (x, logits), y)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    with torch.no_grad():
        x.normal_(), logits.normal_(), ids.random_(-1, 6), sizes.fill_(150)
    graph.replay()
    assert all(map(torch.equal, captured, step()))
