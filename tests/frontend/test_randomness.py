import pytest
import torch
import torch.nn.functional as F
from frontend.checking import compiled, normal
from torch.utils.checkpoint import checkpoint

COUNT = 200_000
SPREAD = 5 / COUNT**0.5
"""Five standard errors of the mean of values whose deviation is 1."""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten().float(), b.flatten().float()]))[0, 1].abs()


def test_dropout_has_the_right_statistics(device):
    ours, report = compiled(lambda x: (F.dropout(x, 0.3), F.dropout(x, 0.3)))
    x = torch.ones(COUNT, device=device)
    first, second = ours(x)
    torch.testing.assert_close(first.unique().cpu(), torch.tensor([0, 1 / 0.7]))
    assert abs((first == 0).float().mean() - 0.3) < SPREAD / 2
    for other in (second, first.roll(1), first.roll(4), ours(x)[0]):
        assert correlation(first, other) < SPREAD
    assert not report.fallbacks
    assert len(report.library_calls) == 2, "one draw of keys for each call"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_uniform_and_normal(dtype, device):
    def draw(x):
        return torch.rand_like(x), torch.randn(x.shape, dtype=x.dtype, device=x.device)

    ours, report = compiled(draw)
    x = torch.empty(400, COUNT // 400, dtype=dtype, device=device).t()
    uniform, gaussian = ours(x)
    assert (uniform.dtype, uniform.stride(), gaussian.dtype) == (dtype, x.stride(), dtype)
    assert 0 <= uniform.min() <= uniform.max() < 1
    quartiles = torch.tensor([0.25, 0.5, 0.75], device=device)
    for values, limits in [(uniform, quartiles), (gaussian, torch.special.ndtri(quartiles))]:
        shares = (values.float().flatten()[:, None] < limits).float().mean(0)
        torch.testing.assert_close(shares, quartiles, atol=SPREAD / 2, rtol=0)
    assert abs(gaussian.float().std() - 1) < SPREAD
    assert not report.fallbacks


def test_manual_seed_repeats_the_numbers(device):
    ours, _ = compiled(
        lambda x: F.dropout(x, 0.5) + torch.randn_like(x) + torch.randperm(99, device=device)
    )
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(torch.stack([ours(torch.ones(99, device=device)) for _ in range(2)]))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert not torch.equal(*draws[0])


def plain(x):
    return F.dropout(x.t(), 0.4).t()


def checkpointed(x):
    return checkpoint(lambda x: plain(x) * plain(x), x, use_reentrant=False)


def checkpointed_with_a_library_draw(x):
    return checkpoint(lambda x: x * x * torch.randint_like(x, 2) / 0.36, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("program", "degree"), [(plain, 1), (checkpointed, 2), (checkpointed_with_a_library_draw, 2)]
)
def test_the_backward_pass_uses_the_forward_mask(program, degree, device):
    ours, _ = compiled(program)
    x = torch.ones(40, 50, device=device, requires_grad=True)
    first, second = ours(x), ours(x)
    assert 0.2 < (first == 0).float().mean() < 0.8
    for y in (first, second):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], degree * y.detach())


def test_dropout_at_its_limits(device):
    x = normal(50, device=device)
    everything, nothing, off = compiled(
        lambda x: (F.dropout(x, 1.0), F.dropout(x, 0.0) * 1, F.dropout(x, 0.5, training=False) * 1)
    )[0](x)
    torch.testing.assert_close((everything, nothing, off), (x * 0, x, x))


def test_pytorch_can_be_asked_to_draw_as_in_eager(device):
    def noisy(x):
        return x + torch.rand_like(x) * torch.randn(7, device=device)

    x, draws = normal(7, device=device), []
    for function in (
        noisy,
        torch.compile(noisy, backend="fusewright", options={"fuse_random": False}),
    ):
        torch.manual_seed(3)
        draws.append(function(x))
    torch.testing.assert_close(*draws)
