"""Freezing keeps what is derived from weights, and never serves it once one has changed."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from frontend.checking import normal
from torch import nn

from fusewright import torch_private
from fusewright.frontend.backend import compile_module
from fusewright.frontend.settings import Settings
from fusewright.runtime.freezing import FrozenValues


def network(device="cpu"):
    torch.manual_seed(0)
    block = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3, 2, bias=False)
    )
    for tensor in block[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return block.to(device).eval()


def frozen(module, **options):
    torch._dynamo.reset()
    return torch.compile(module, backend="fusewright", options={"freezing": True, **options})


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def packed(monkeypatch):
    """A weak reference to each of the results that were frozen."""
    references, reference = [], FrozenValues.reference

    def recording(self, *weights):
        values = reference(self, *weights)
        if not any(x() is values[0] for x in references):
            references.append(weakref.ref(values[0]))
        return values

    monkeypatch.setattr(FrozenValues, "reference", recording)
    return references


def step_with(optimizer, **options):
    def change(module, x):
        with torch.enable_grad():
            module(x).mean().backward()
        optimizer([module[0].weight], lr=0.01, **options).step()

    return change


CHANGES = {
    "in place": lambda module, _: module[0].weight.mul_(2),
    "state dict": lambda module, _: module.load_state_dict(
        {name: x + 1 for name, x in module.state_dict().items()}
    ),
    "new data": lambda module, _: setattr(module[3].weight, "data", module[3].weight.data * 3),
    "new parameter": lambda module, _: setattr(module[0], "bias", nn.Parameter(-module[0].bias)),
    "statistics": lambda module, x: (module.train()(x), module.eval()),
    "optimiser": step_with(torch.optim.SGD),
    "fused optimiser": step_with(torch.optim.Adam, fused=True),
}


@torch.no_grad()
def test_a_changed_weight_is_never_served_stale(device):
    module, x = network(device), normal(2, 3, 9, 9, device=device)
    ours = frozen(module)
    for name, change in CHANGES.items():
        before = ours(x)
        change(module, x)
        assert not torch.allclose(module(x), before), name
        torch.testing.assert_close(ours(x), module(x), rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.skipif(not torch_private.has_onednn(), reason="needs oneDNN")
@torch.no_grad()
def test_filters_are_packed_once_with_the_batch_norm_folded_in(packed):
    module, x, plans = network(), normal(2, 3, 9, 9), set()
    backend = functools.partial(
        compile_module, settings=Settings(freezing=True), observer=lambda plan, _: plans.add(plan)
    )
    ours = torch.compile(module, backend=backend)
    ours(x)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(ours(x), module(x))
    names = [event.name for event in profile.events()]
    assert names.count("mkldnn::_convolution_pointwise") == 2
    (plan,) = plans
    norms = [x for x in plan.graph.nodes if x.op.name in ("rsqrt", "fma")]
    assert not norms
    assert "mkldnn::_reorder_convolution_weight" not in names and len(packed) == 1
    x[0, 0, 4, 4] = float("nan")
    torch.testing.assert_close(ours(x), module(x), equal_nan=True)


@torch.no_grad()
def test_modules_that_share_a_graph_keep_their_own_values_while_they_live(packed):
    first, x = network(), normal(2, 3, 9, 9)
    second = copy.deepcopy(first)
    second[0].weight.neg_()
    ours = frozen(lambda module, x: module(x))
    for module in (first, second, first, second):
        torch.testing.assert_close(ours(module, x), module(x))
    assert len(packed) == 2
    del module, second
    gc.collect()
    assert [x() is None for x in packed] == [False, True]


def test_weights_that_count_no_writes_are_derived_at_each_call():
    with torch.inference_mode():
        module, x = network(), normal(2, 3, 9, 9)
        ours = frozen(module)
        ours(x)
        module[0].weight.mul_(2)
        torch.testing.assert_close(ours(x), module(x))


@torch.no_grad()
def test_vectors_and_scalars_of_any_dtype_are_watched():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer(normal(8).to(torch.float8_e4m3fn))
            self.counts, self.scale = nn.Buffer(torch.arange(8)), nn.Buffer(torch.tensor(2.0))
            self.gains = nn.Buffer(normal(8, seed=1))

        def forward(self, x):
            return x * (self.codes.float() * self.gains + self.counts * self.scale)

    module, x = Scaled(), normal(3, 8)
    ours = frozen(module)
    for buffer in module.buffers():
        ours(x)
        buffer.data.fill_(3)
        torch.testing.assert_close(ours(x), module(x))


def test_training_is_not_frozen(packed):
    module, x = network(), normal(2, 3, 9, 9)
    actual, expected = (
        torch.autograd.grad(f(x).sum(), module[0].weight) for f in (frozen(module), module)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert not packed


@torch.no_grad()
def test_a_quantised_weight_is_not_kept_as_floats(packed):
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer(torch.randint(-8, 8, (256, 256), dtype=torch.int8))

        def forward(self, x):
            return x @ (self.codes * 0.5)

    module, x = Quantised(), normal(64, 256)
    torch.testing.assert_close(frozen(module)(x), module(x), rtol=1e-4, atol=1e-4)
    assert not packed
