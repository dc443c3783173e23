"""Inputs and expected values for the JAX tests. The reference runs in PyTorch, shard by shard."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from moe import moe_reference as reference

import fusewright.jax as fj


def to_jax(x, dtype=None):
    return jnp.asarray(x.detach().numpy(), dtype)


def to_torch(x):
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return torch.tensor(np.asarray(x).astype(np.float64 if is_float else np.int64))


def sharded_mask(shards, tokens, experts, rows):
    """Each shard routes a few cells fewer than it has rows, and not as many as another."""
    masks = [
        reference.random_mask(tokens // shards, experts, max(rows // shards - 3 * shard, 0))
        for shard in range(shards)
    ]
    return torch.cat(masks)


def check_round_trip(
    shape, *, dtype=torch.float32, align_size=None, block_size=1024, shards=1, place=lambda x: x
):
    """Every result and gradient against the reference. Returns the compiled module's text."""
    tokens, experts, hidden, topk = shape
    rows, align, kind = tokens * topk, align_size or 1, jnp.dtype(str(dtype).split(".")[1])
    torch.manual_seed(0)
    mask = sharded_mask(shards, tokens, experts, rows)
    x, grad = (torch.randn(tokens, hidden).to(dtype).double() for _ in range(2))
    probs, weights = (torch.rand(tokens, experts).double() for _ in range(2))

    def run(x, probs, weights, mask):
        out, permuted, row_id_map, offsets, counts = fj.token_dispatch(
            x, mask, rows, probs, align_size, block_size=block_size
        )
        weighted = fj.token_combine(out, row_id_map, weights, offsets)
        scaled = (out * permuted[:, None]).astype(x.dtype)
        summed = fj.token_combine(scaled, row_id_map, None, offsets)
        return weighted + summed, (out, permuted, row_id_map, offsets, counts)

    def step(x, probs, weights, mask, grad):
        y, pull, rest = jax.vjp(lambda *a: run(*a, mask), x, probs, weights, has_aux=True)
        return y, pull(grad), rest

    operands = to_jax(x, kind), to_jax(probs, "float32"), to_jax(weights, "float32"), to_jax(mask)
    operands = [place(array) for array in (*operands, to_jax(grad, kind))]
    compiled = jax.jit(step).lower(*operands).compile()
    y, grads, (out, permuted, row_id_map, offsets, counts) = compiled(*operands)

    own = (rows // shards + experts * (align - 1)) // align * align
    masks = mask.chunk(shards)
    parts = zip(x.chunk(shards), probs.chunk(shards), masks, strict=True)
    outs, permuteds = zip(*(reference.permute(*part, own, align) for part in parts), strict=True)
    paddings = [reference.padding(part, align) for part in masks]
    assert out.dtype == kind and torch.equal(to_torch(out), torch.cat(outs))
    assert torch.equal(to_torch(permuted), torch.cat(permuteds))
    assert torch.equal(to_torch(row_id_map), torch.cat([reference.row_id_map(m) for m in masks]))
    assert counts.dtype == row_id_map.dtype == jnp.int32
    assert torch.equal(to_torch(counts), torch.cat([target for target, _ in paddings]))
    if align_size is None:
        assert offsets is None
    else:
        assert torch.equal(to_torch(offsets), torch.cat([before for _, before in paddings]))

    # The round trip does not depend on the shards, so it is checked against the unsharded answer.
    leaves = [leaf.requires_grad_() for leaf in (x, probs, weights)]
    whole, whole_probs = reference.permute(x, probs, mask, rows)
    expected = reference.unpermute(whole, weights, mask)
    expected = expected + reference.unpermute(whole * whole_probs[:, None], None, mask)
    wanted = [expected, *torch.autograd.grad(expected, leaves, grad)]
    for found, value in zip([y, *grads], wanted, strict=True):
        reference.assert_close(to_torch(found), value, dtype)
    return compiled.as_text()
