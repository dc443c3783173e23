"""The version of nvFuser whose API this package has."""

from __future__ import annotations

import operator
from collections.abc import Callable

from torch.torch_version import Version  # type: ignore[attr-defined]

__all__ = ["NvfuserVersion", "Version", "__version__", "version"]


def _comparison(compare: Callable[[Version, Version], bool]) -> Callable[[str, object], bool]:
    def method(self: str, other: object) -> bool:
        try:
            return compare(Version(str(self)), Version(str(other).partition("+")[0]))
        except ValueError:
            return NotImplemented  # type: ignore[no-any-return]

    return method


class NvfuserVersion(str):
    """Compares as a version against strings and `Version`s: "0.2.36" is above "0.2.8"."""

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = str.__hash__


__version__ = NvfuserVersion("0.2.36")


def version() -> NvfuserVersion:
    return __version__
