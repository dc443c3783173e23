"""The errors that fusewright raises."""

from __future__ import annotations


class FusewrightError(RuntimeError):
    """Base class: the facts, then the user's line and a way out where they are known."""

    def __init__(self, message: str, *, at: object = None, hint: str | None = None) -> None:
        lines = [message]
        if at is not None:
            lines.append(f"  at {at}")
        if hint is not None:
            lines.append(f"  hint: {hint}")
        # Dynamo cannot trace `super().__init__`, and would report that in place of this error.
        self.args = ("\n".join(lines),)


class GraphError(FusewrightError):
    """An op was given operands or attributes that it does not accept."""


class InputError(FusewrightError):
    """The arguments of a call do not fit the program. Nothing has been launched."""


class LimitError(InputError):
    """A program is larger than the compiler takes on."""


class SetupError(InputError):
    """This operating system, GPU or installation cannot run generated kernels."""


class ScheduleError(FusewrightError):
    """A schedule step is illegal for the kernel that it was applied to."""


class CompilerError(FusewrightError):
    """A fault in fusewright itself."""


class ShardingError(FusewrightError):
    """A sharding does not fit its tensor or the processes, or the processes do not agree."""


class TraceError(FusewrightError):
    """A function does something that a recorded program could not repeat."""


class GradientError(FusewrightError):
    """A gradient would have to pass through an op that has no rule for it."""


class ExportError(FusewrightError):
    """A program holds something that the chosen form cannot express."""


class FormatError(FusewrightError):
    """A saved program is damaged, too large, or of a newer version."""


class DivergenceError(FusewrightError):
    """`FUSEWRIGHT_CHECK` found that an optimised run gives a wrong result."""
