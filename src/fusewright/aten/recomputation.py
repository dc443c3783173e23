"""Random ops that a backward pass computes again, under activation checkpointing."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.aten import library
from fusewright.aten.lowerings.random import is_key_draw
from fusewright.aten.sources import name_of


def keep_keys(joint: fx.GraphModule) -> None:
    """Have the backward pass get each key from the forward pass, even under checkpointing."""
    for node in joint.graph.nodes:
        if is_key_draw(node) and "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def settle_library_draws(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """Finish what the partitioner does to a random op that runs in PyTorch.

    It saves the generator's state beside each, and leaves the new nodes without fake tensors.
    Attention with no dropout is spared the state, which CUDA graphs cannot record.
    """
    output = forward.graph.output_node()
    outputs: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    states = [x for x in outputs if _is_saved_state(x)]
    replays = [
        user
        for node in backward.graph.find_nodes(op="placeholder")
        for user in node.users
        if name_of(user) == "run_with_rng_state" and user.args[0] is node
    ]
    for state, replay in zip(states, replays, strict=True):
        save = state.args[0]
        (result,) = (user for user in save.users if user is not state)
        draw, *arguments = save.args
        if library.draws_random_numbers(draw, arguments, save.kwargs):
            save.meta = result.meta | {"val": (state.meta["val"], result.meta["val"])}
            replay.meta = dict(result.meta)
            continue
        outputs.remove(state)
        output.args = (tuple(outputs),)
        result.replace_all_uses_with(save)
        placeholder = replay.args[0]
        for call, skipped in ((save, 1), (replay, 2)):
            call.target, call.args, call.meta = draw, call.args[skipped:], dict(result.meta)
        for node in (state, result, placeholder):
            node.graph.erase_node(node)
    if states:
        forward.recompile()
        backward.recompile()


def _is_saved_state(node: Any) -> bool:
    is_item = isinstance(node, fx.Node) and node.target is operator.getitem
    return is_item and name_of(node.args[0]) == "run_and_save_rng_state" and node.args[1] == 0
