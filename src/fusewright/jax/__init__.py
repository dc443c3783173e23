"""Mixture-of-experts token permutation for JAX, on fusewright's kernels. Needs the extra `jax`."""

try:
    from fusewright.jax.permutation import (
        make_row_id_map,
        sort_chunks_by_index,
        token_combine,
        token_dispatch,
    )
except ModuleNotFoundError as error:
    if error.name not in ("jax", "jaxlib"):
        raise
    raise ModuleNotFoundError(
        "fusewright.jax needs JAX: pip install 'fusewright[jax]'", name=error.name
    ) from error

__all__ = ["make_row_id_map", "sort_chunks_by_index", "token_combine", "token_dispatch"]
