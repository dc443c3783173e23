"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import dataclasses
import traceback
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import fusewright
from fusewright.cli.reporting import Status, finish, printable, working

app = typer.Typer(
    help="Look into a saved program or a repro script.\n\n"
    "Exit status: 0 done, 1 something is wrong, 2 bad input, 3 a fault in fusewright.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cache_app = typer.Typer(help="Manage the disk cache of compiled kernels.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

_TARGET = "A file from Program.save, or a script that defines program, fd or model, and inputs."
TargetPath = Annotated[Path, typer.Argument(metavar="TARGET", help=_TARGET)]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N, in place of the target's.")]
Inputs = Annotated[
    Path | None,
    typer.Option(help="A safetensors file of a saved program's arguments. Else they are made up."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


class Form(StrEnum):
    PYTHON = "python"
    STABLEHLO = "stablehlo"
    DOT = "dot"
    SAVED = "saved"


_SUFFIXES = {
    ".py": Form.PYTHON,
    ".mlir": Form.STABLEHLO,
    ".dot": Form.DOT,
    ".safetensors": Form.SAVED,
}


@app.callback()
def before_command(
    context: typer.Context, device: Annotated[str | None, typer.Option(hidden=True)] = None
) -> None:
    if device is not None:
        example = f"fusewright {context.invoked_subcommand} --device {device} ..."
        raise typer.BadParameter(f"it goes after the command: {example}", param_hint="--device")


@app.command()
def explain(
    target: TargetPath,
    html: Annotated[Path | None, typer.Option(help="Also save a page.")] = None,
    inputs: Inputs = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """List the kernels, library calls and fallbacks that the target runs, the slowest first."""
    with working(as_json) as progress:
        from fusewright.cli.targets import open_target

        opened = open_target(target, device, inputs, progress)
        progress("compiling")
        with opened.in_force():
            report = fusewright.explain(opened.program, *opened.inputs, **opened.keywords)
            progress("timing each step")
            if html is not None:
                report.save(html)
            kinds = ("kernels", "library_calls", "fallbacks", "steps")
            facts = {kind: list(map(dataclasses.asdict, getattr(report, kind))) for kind in kinds}
            text = str(report)
    finish(as_json, facts, text)


@app.command()
def bisect(
    target: TargetPath,
    gradients: Annotated[bool, typer.Option("--gradients", help="Check gradients too.")] = False,
    repro: Annotated[Path | None, typer.Option(help="Where to save a minimal script.")] = None,
    inputs: Inputs = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Find the first op at which the optimised run goes wrong. Exits with 1 if there is one."""
    with working(as_json) as progress:
        from fusewright.cli.targets import open_target
        from fusewright.export.atomic import write_text

        found = open_target(target, device, inputs, progress).bisect(progress, gradients=gradients)
        if found is not None and repro is not None:
            write_text(repro, found.repro)
    if found is None:
        finish(as_json, {"divergence": None}, "no divergence: the optimised run is right")
    else:
        finish(as_json, {"divergence": dataclasses.asdict(found)}, str(found), Status.FOUND)


@app.command()
def export(
    target: TargetPath,
    to: Annotated[
        Form | None, typer.Option(help="By default, as the output's suffix says.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Else it is printed.")
    ] = None,
    embed_weights: Annotated[bool, typer.Option(help="Else StableHLO takes them.")] = True,
    inputs: Inputs = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write the target as Python (.py), StableHLO (.mlir), DOT (.dot) or a saved program."""
    with working(as_json) as progress:
        form = to or (_SUFFIXES.get(output.suffix) if output else Form.PYTHON)
        if form is None or (form is Form.SAVED and output is None):
            raise fusewright.InputError("give --to and --output, or an output with a known suffix")
        if output is not None and output.exists() and target.exists() and output.samefile(target):
            raise fusewright.InputError(f"the output would replace {target}")
        from fusewright.cli.targets import open_target
        from fusewright.export.atomic import write_text

        opened = open_target(target, device, inputs, progress, is_called=False)
        program, text = opened.program, ""
        progress(f"exporting to {form}")
        if form is Form.SAVED and output is not None:
            program.save(output)
        elif form is Form.STABLEHLO:
            text = program.to_stablehlo(
                *opened.inputs, embed_weights=embed_weights, **opened.keywords
            )
        else:
            text = program.to_python() if form is Form.PYTHON else program.to_dot()
        if text and output is not None:
            write_text(output, text)
    facts: dict[str, Any] = {"output": str(output)} if output else {"text": text}
    finish(as_json, {"form": form} | facts, f"wrote {output}" if output else text.rstrip())


@app.command()
def bench(
    target: TargetPath,
    seconds: Annotated[float, typer.Option(min=0, help="Roughly how long to time each.")] = 1.0,
    inputs: Inputs = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time the optimised run against the op-by-op replay. Exits with 1 if it is not right."""
    with working(as_json) as progress:
        from fusewright.cli.targets import open_target

        opened = open_target(target, device, inputs, progress)
        if found := opened.bisect(progress):
            raise fusewright.DivergenceError(f"nothing was timed, because {found}")
        facts = opened.bench(progress, seconds)
    rows = (
        f"{name:<10}{facts[f'{name}_seconds'] * 1e6:>12,.1f} µs" for name in ("optimised", "replay")
    )
    finish(
        as_json,
        facts,
        "\n".join([*rows, f"{facts['speedup']:.2f} times as fast on {facts['device']}"]),
    )


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(help="A Python script that imports nvFuser.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed to the script.")] = None,
    device: Device = None,
) -> None:
    """Run an nvFuser script, unchanged, on fusewright. Options go before the script."""
    from fusewright.cli.run import run_script

    if device is None and any(x.partition("=")[0] == "--device" for x in arguments or ()):
        typer.echo(
            "note: a --device after the script is passed to the script. To have fusewright move "
            f"its tensors, put it first: fusewright run --device DEVICE {printable(str(script))}",
            err=True,
        )
    try:
        run_script(script, device, arguments or ())
    except fusewright.InputError as error:
        if any(
            frame.filename == str(script) for frame in traceback.extract_tb(error.__traceback__)
        ):
            raise  # The script's own traceback says more.
        typer.echo(printable(f"error: {error}"), err=True)
        raise typer.Exit(Status.BAD_INPUT) from None


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show versions, devices and the cache. Exits with 1 if a device cannot run a kernel."""
    with working(as_json) as progress:
        progress("running a kernel on each device")
        from fusewright.cli.doctor import describe, diagnose

        facts = diagnose()
    is_broken = any(entry["problem"] for entry in facts["devices"])
    finish(as_json, facts, describe(facts), Status.FOUND if is_broken else Status.OK)


@cache_app.command()
def info(as_json: Json = False) -> None:
    """Show where the cache is and how much it holds."""
    from fusewright.cli.storage import cache_facts, describe_cache

    facts = cache_facts()
    finish(as_json, facts, describe_cache(facts))


@cache_app.command()
def clear(as_json: Json = False) -> None:
    """Remove every compiled kernel. Other files in the folder stay. Exits with 1 if any is left."""
    from fusewright.native import cache

    before = len(cache.entries())
    cache.trim(0)
    left = len(cache.entries())
    text = f"removed {before - left} entries from {cache.directory()}"
    text += f"; {left} could not be removed" * bool(left)
    finish(as_json, {"removed": before - left, "left": left}, text, Status(bool(left)))
