"""The `mode` and `options` of `torch.compile`: ours, and those that Inductor's users pass."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from fusewright.errors import InputError
from fusewright.torch_private import dynamo

logger = logging.getLogger("fusewright")


@dataclass(frozen=True)
class Settings:
    cuda_graphs: bool = False
    """Record the launches of each graph once, and replay them."""
    fuse_random: bool = True
    """Draw random numbers in our kernels. If false PyTorch draws them, as it does in eager."""
    freezing: bool = False
    """In inference, keep what is derived from weights alone until one of them changes."""


_MODES = {"default": Settings(), "reduce-overhead": Settings(cuda_graphs=True)}
_TUNING_MODES = {"max-autotune": "reduce-overhead", "max-autotune-no-cudagraphs": "default"}
"""Each with the mode that does the same, but for tuning."""
_OPTIONS = [field.name for field in dataclasses.fields(Settings)]
_RENAMED = {"triton.cudagraphs": "cuda_graphs", "fallback_random": "fuse_random"}
"""Inductor's options that we have under another name."""


def settings_for(mode: str | None, options: Mapping[str, object] | None) -> Settings:
    mode = mode or "default"
    if mode not in _MODES and mode not in _TUNING_MODES:
        raise InputError(
            f"the fusewright backend has no mode {mode!r}",
            hint=f"the modes are {[*_MODES, *_TUNING_MODES]}",
        )
    chosen: dict[str, bool] = {}
    ignored = []
    for name, value in (options or {}).items():
        if name == "guard_filter_fn":  # Dynamo has already acted on this one.
            continue
        if (own := _RENAMED.get(name, name)) in _OPTIONS:
            if not isinstance(value, bool):
                raise InputError(f"the option {name!r} must be True or False, got {value!r}")
            value = not value if name == "fallback_random" else value
            if chosen.setdefault(own, value) != value:
                raise InputError(f"two options disagree about {own!r}: {dict(options or {})}")
        elif dynamo.is_inductor_option(name):
            ignored.append(name)
        else:
            raise InputError(
                f"the fusewright backend has no option {name!r}", hint=f"the options are {_OPTIONS}"
            )
    if mode in _TUNING_MODES:
        _warn_once(
            f"mode={mode!r} runs as mode={_TUNING_MODES[mode]!r}: fusewright makes no choice by "
            "timing, so it has nothing to tune"
        )
    if ignored:
        _warn_once(
            f"these options are Inductor's, and have no effect: {', '.join(sorted(ignored))}"
        )
    return dataclasses.replace(_MODES[_TUNING_MODES.get(mode, mode)], **chosen)


@cache
def _warn_once(message: str) -> None:
    """The backend is called again for each graph, with the same settings."""
    logger.warning("%s", message)
