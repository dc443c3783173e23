"""The command-line options that the benchmarks share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import torch

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DEFAULT_DTYPE = {"cuda": "bfloat16", "cpu": "float32"}


def common_parser(description: str | None, inductor: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_device_and_filter(parser)
    if inductor:
        parser.add_argument("--no-inductor", action="store_true", help="leave Inductor out")
    parser.add_argument("--json", type=output_path, metavar="PATH", help="also write results here")
    return parser


def add_device_and_filter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cuda or cpu (default: %(default)s)",
    )
    parser.add_argument(
        "--filter", "--match", type=pattern, default="", help="run the cases that this regex finds"
    )


def add_backend_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        default="fusewright",
        help="the torch.compile backend to check and time (default: %(default)s)",
    )


def add_jobs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        type=positive,
        default=1,
        help="compile in this many processes, which all pause while one is timed",
    )


def check_jobs(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Compiling on a CPU slows what is timed there."""
    if options.jobs > 1 and options.device != "cuda":
        parser.error("--jobs needs --device cuda")


def compiled_backends(options: argparse.Namespace) -> list[str]:
    """The backend under test, which comes first, and its peer."""
    alone = options.no_inductor or options.backend == "inductor"
    return [options.backend] if alone else [options.backend, "inductor"]


def select(parser: argparse.ArgumentParser, names: Iterable[str], regex: str) -> list[str]:
    names = list(dict.fromkeys(names))
    chosen = [name for name in names if re.search(regex, name)]
    if not chosen:
        shown = ", ".join(names[:24]) + (", ..." if len(names) > 24 else "")
        parser.error(f"{regex!r} matches none of: {shown}")
    return chosen


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _device(text: str) -> str:
    if text not in DEFAULT_DTYPE:
        raise argparse.ArgumentTypeError(f"expected cuda or cpu, got {text!r}")
    if text == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("PyTorch finds no CUDA device")
    return text


def pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None
    return text


def output_path(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file name in an existing folder")
    return path
