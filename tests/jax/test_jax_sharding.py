import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_cases import check_round_trip, sharded_mask, to_jax, to_torch
from moe import moe_reference as reference

import fusewright.jax as fj

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def placer(devices, kind=AUTO, shape=(4,), spec=("t",)):
    names = ("t", "other")[: len(shape)]
    mesh = Mesh(np.reshape(devices, shape), names, axis_types=(kind,) * len(shape))
    return lambda x: jax.device_put(x, NamedSharding(mesh, P(*spec)))


def assert_no_collective(text):
    assert "num_partitions=4" in text and "fusewright_" in text
    assert not re.findall(r"all-(?:gather|reduce|to-all)|collective-|reduce-scatter", text)


@pytest.mark.parametrize(
    ("kind", "block_size", "align_size"),
    [
        (AUTO, 32, 8),
        (EXPLICIT, 100, 16),
        *(
            pytest.param(AUTO, block_size, align_size, marks=pytest.mark.slow)
            for block_size, align_size in [(100, None), (1024, 128), (4096, None)]
        ),
    ],
)
def test_each_shard_permutes_its_own_tokens(cpus, kind, block_size, align_size):
    shape = (4 * (2 * block_size + 11), 5, 24, 2)
    options = {"block_size": block_size, "align_size": align_size}
    assert_no_collective(check_round_trip(shape, shards=4, place=placer(cpus, kind), **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "align_size"),
    [((128, 4, 64, 2), 8), ((4096, 32, 1280, 2), 128), ((4096, 256, 4096, 6), 16)],
)
def test_the_contracts_shapes(cpus, shape, align_size):
    options = {"align_size": align_size, "dtype": torch.bfloat16}
    assert_no_collective(check_round_trip(shape, shards=4, place=placer(cpus), **options))


@pytest.mark.parametrize("block_size", [32, 100, 1024, 4096])
def test_maps_with_a_ragged_last_block_on_every_shard(cpus, block_size):
    tokens = 4 * (2 * block_size + 11)
    mask = sharded_mask(4, tokens, 5, 2 * tokens)
    mask[tokens // 4 : tokens // 2] = False  # A shard with nothing routed.
    placed = placer(cpus)(to_jax(mask))
    compiled = fj.make_row_id_map.lower(placed, block_size).compile()
    assert_no_collective(compiled.as_text())
    expected = torch.cat([reference.row_id_map(part) for part in mask.chunk(4)])
    assert torch.equal(to_torch(compiled(placed)), expected)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_mesh_with_another_axis(cpus, kind):
    place, x, mask = placer(cpus, kind, (2, 2)), torch.randn(40, 8), sharded_mask(2, 40, 3, 60)

    def round_trip(x, mask):
        out, _, row_id_map, offsets, counts = fj.token_dispatch(x, mask, 60, align_size=4)
        return fj.token_combine(out, row_id_map, None, offsets), counts

    operands = place(to_jax(x)), place(to_jax(mask))
    compiled = jax.jit(round_trip).lower(*operands).compile()
    assert_no_collective(compiled.as_text())
    y, counts = compiled(*operands)
    reference.assert_close(to_torch(y), x * mask.sum(1, keepdim=True), torch.float32)
    by_shard = to_torch(counts).view(2, -1)
    assert torch.equal(
        by_shard[:, :3], torch.stack([reference.padding(m, 4)[0] for m in mask.chunk(2)])
    )
    assert not by_shard[:, 3:].any()


@pytest.mark.parametrize("split", ["tokens", "mask"])
def test_operands_that_arrive_split_differently(cpus, split):
    x, mask = torch.randn(40, 8), sharded_mask(4, 40, 3, 60)
    places = placer(cpus), placer(cpus, spec=())
    first, second = places if split == "tokens" else reversed(places)

    def round_trip(x, mask):
        out, _, row_id_map, _, _ = fj.token_dispatch(x, mask, 60)
        return fj.token_combine(out, row_id_map)

    for function in (round_trip, jax.jit(round_trip)):
        y = function(first(to_jax(x)), second(to_jax(mask)))
        reference.assert_close(to_torch(y), x * mask.sum(1, keepdim=True), torch.float32)


def test_inside_shard_map(cpus):
    x, mask, place = torch.randn(40, 8), sharded_mask(4, 40, 3, 60), placer(cpus)

    def round_trip(x, mask):
        out, _, row_id_map, _, _ = fj.token_dispatch(x, mask, 15)
        return fj.token_combine(out, row_id_map)

    operands = place(to_jax(x)), place(to_jax(mask))
    mesh = operands[0].sharding.mesh
    mapped = jax.shard_map(round_trip, mesh=mesh, in_specs=P("t"), out_specs=P("t"))
    grad = jax.jit(jax.grad(lambda *a: mapped(*a).sum()))(*operands)
    assert torch.equal(to_torch(grad), mask.sum(1, keepdim=True).expand(40, 8).double())


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_each_shard_sorts_its_own_chunks(cpus, kind):
    x, order, place = torch.randn(28, 2), [2, 0, 1], placer(cpus, kind)
    sizes = [[2, 1, 3], [0, 7, 0], [1, 1, 1], [3, 0, 4]]

    def step(x, sizes):
        out, pull, _ = jax.vjp(
            lambda x: fj.sort_chunks_by_index(x, sizes, jnp.array(order)), x, has_aux=True
        )
        return out, *pull(out)

    operands = place(to_jax(x)), place(jnp.array(sizes).flatten())
    compiled = jax.jit(step).lower(*operands).compile()
    assert_no_collective(compiled.as_text())
    out, restored = map(to_torch, compiled(*operands))
    parts = zip(x.double().chunk(4), sizes, strict=True)
    assert torch.equal(out, torch.cat([reference.sort_chunks(*part, order) for part in parts]))
    assert torch.equal(restored, x.double())


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_rows_must_divide_among_the_shards(cpus, kind):
    place = placer(cpus, kind)
    with pytest.raises(Exception, match="num_out_tokens: expected a multiple of the 4 shards"):
        fj.token_dispatch(place(jnp.ones((40, 8))), place(jnp.ones((40, 3), bool)), 62)


def test_a_mesh_that_only_in_shardings_names_must_be_set(cpus):
    x, mask = np.ones((40, 8), "float32"), np.ones((40, 3), bool)
    split = NamedSharding(Mesh(cpus, ("t",)), P("t"))
    dispatch = jax.jit(lambda *both: fj.token_dispatch(*both, 120), in_shardings=split)
    with pytest.raises(Exception, match="their mesh was not known while tracing"):
        dispatch(x, mask)
    with jax.set_mesh(split.mesh):
        assert dispatch(x, mask)[-1].tolist() == [10] * 12


def test_the_example_of_the_manual(platform):
    page, variables = Path(__file__).parents[2] / "docs" / "moe.md", {}
    exec(re.search(r"```python\n(import jax\n.*?)```", page.read_text(), re.DOTALL)[1], variables)
    assert variables["counts"].shape == (jax.device_count() * variables["experts"],)
