"""Large results are ordinary tensors, and their memory is reused only when nothing can see it."""

import io
import weakref
from pathlib import Path

import pytest
import torch
from cpu_harness import vector_plan

from fusewright import FusewrightError
from fusewright.cpu import allocation
from fusewright.cpu.allocation import LARGE_BYTES, MOST_STORAGES, StoragePool

LENGTH = LARGE_BYTES // 4


def allocate(pool, length=LENGTH):
    return pool.allocate((length,), (1,), torch.float32)


def primed_pool():
    pool = StoragePool(1 << 26)
    allocate(pool)
    return pool


def test_sizes_that_do_not_recur_are_not_kept():
    pool = StoragePool(1 << 30)
    for extra in range(10):
        allocate(pool, LENGTH + extra)
    assert pool.bytes_kept == 0


def test_a_dropped_tensor_lends_its_memory_to_any_of_its_size():
    pool = primed_pool()
    allocate(pool).view(torch.int32).fill_(7)
    again = pool.allocate((2, LENGTH // 2), (1, 2), torch.int32)
    assert (again.shape, again.stride()) == ((2, LENGTH // 2), (1, 2))
    assert (again == 7).all()
    assert pool.bytes_kept == LARGE_BYTES


HOLDERS = {
    "itself": (lambda x: x, lambda held: held),
    "view": (lambda x: x[5:], lambda held: held),
    "detached": (lambda x: x.detach(), lambda held: held),
    "storage": (lambda x: x.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "weak storage": (
        lambda x: weakref.ref(x.untyped_storage()),
        lambda held: torch.empty(0).set_(held()),
    ),
    "numpy": (lambda x: x.numpy(), torch.from_numpy),
    "dlpack": (torch.to_dlpack, torch.from_dlpack),
    "saved for backward": (
        lambda x: x * torch.ones(1, requires_grad=True),
        lambda held: held.grad_fn._saved_self,
    ),
    "lazy clone": (lambda x: x._lazy_clone(), lambda held: held),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_is_still_reachable_is_not_reused(holder):
    pool, (hold, read) = primed_pool(), HOLDERS[holder]
    held = hold(allocate(pool).fill_(1))
    allocate(pool).fill_(2)
    assert (read(held) == 1).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.share_memory_(),
        lambda x: x.numpy(),
        lambda x: x.resize_(2 * LENGTH),
        lambda x: x.untyped_storage().resize_(0),
    ],
)
def test_a_storage_that_was_changed_is_not_handed_on(change):
    pool = primed_pool()
    change(allocate(pool))
    storage = allocate(pool).untyped_storage()
    assert storage.nbytes() == LARGE_BYTES
    assert storage.resizable()
    assert not storage.is_shared()


def test_reused_results_are_ordinary_tensors():
    plan, x = vector_plan(lambda v: v + 1, [torch.float32]), torch.zeros(LENGTH)
    plan(x)
    with torch.inference_mode():
        address = plan(x)[0].data_ptr()
    (y,) = plan(x)
    assert y.data_ptr() == address
    assert type(y) is torch.Tensor
    assert not y.is_inference()
    assert y._base is None
    torch.save(y, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), x + 1)
    assert torch.equal(y.resize_(2 * LENGTH)[:LENGTH], x + 1)
    y.requires_grad_().sum().backward()
    assert (y.grad == 1).all()


@pytest.mark.parametrize("limit", [0, 5 * LARGE_BYTES, 1 << 30])
def test_what_is_kept_stays_bounded(limit):
    pool = StoragePool(limit)
    for call in range(200):
        allocate(pool, LENGTH + call // 2)
    assert limit == 0 or pool.bytes_kept > 0
    assert pool.bytes_kept <= min(limit, MOST_STORAGES * (LARGE_BYTES + 400))


def test_releasing_memory_leaves_live_tensors_alone():
    _, kept = (
        allocation.allocator(None)((LENGTH,), (1,), torch.float32).fill_(3) for _ in range(2)
    )
    assert allocation.shared_pool().bytes_kept
    allocation.release_memory()
    assert not allocation.shared_pool().bytes_kept
    assert (kept == 3).all()


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CPU_POOL_MB", "1G")
    with pytest.raises(FusewrightError, match=r"FUSEWRIGHT_CPU_POOL_MB.*'1G'"):
        allocation.shared_pool.__wrapped__()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
def test_fresh_memory_asks_for_huge_pages():
    x = allocate(StoragePool(0), 16 * LENGTH)
    middle, is_inside = x.data_ptr() + x.nbytes // 2, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, *words = line.split()
        if not name.endswith(":"):
            start, end = (int(address, 16) for address in name.split("-"))
            is_inside = start <= middle < end
        elif is_inside and name == "VmFlags:":
            flags = words
    assert "hg" in flags
