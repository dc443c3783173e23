"""The page's tables. Each is a function of `load`, which gives a result by its name."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable

from benchmarks.page.labels import label
from benchmarks.page.results import Result, Row

Load = Callable[[str], Result]
Table = Callable[[Load], str]

BEHIND = 1 / 1.03
"""A case counts as slower if it takes over 3% longer, since runs differ by up to that much."""
DEVICES = {"gpu": "GPU", "cpu": "CPU"}


def markdown(rows: Iterable[Row], columns: dict[str, str]) -> str:
    """`columns` maps headings to format strings. A column that no row can fill is left out."""

    def cell(template: str, row: Row) -> str:
        try:
            return template.format_map(row)
        except KeyError:
            return ""

    rows = list(rows)
    cells = {heading: [cell(x, row) for row in rows] for heading, x in columns.items()}
    cells = {heading: column for heading, column in cells.items() if any(column)}
    lines = [list(cells), ["---"] * len(cells), *zip(*cells.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rows_of(load: Load, *names: str) -> list[Row]:
    return [
        row | {"label": label(row["name"]), "device": DEVICES[name[-3:]]}
        for name in names
        for row in load(name).rows.values()
    ]


def plain(names: str, columns: dict[str, str]) -> Table:
    """A line for each case of the results whose names are given, with spaces between them."""
    return lambda load: markdown(rows_of(load, *names.split()), columns)


def side_by_side(load: Load, *names: str) -> list[Row]:
    """Joins the rows named case/side. A side's figures become `{side[figure]}`."""
    joined: dict[tuple[str, str], Row] = defaultdict(dict)
    for row in rows_of(load, *names):
        case, side = row["name"].split("/")
        about = {"name": case, "label": label(case), "device": row["device"]}
        joined[row["device"], case] |= about | {side: row}
    return list(joined.values())


def models(load: Load) -> str:
    columns = {
        "Model": "{label}",
        "On": "{device}",
        "Eager, ms": "{eager[step_ms]:.1f}",
        "Inductor, ms": "{inductor[step_ms]:.1f}",
        "fusewright, ms": "{fusewright[step_ms]:.1f}",
        "Speed-up": "{fusewright[speedup_over_inductor]:.2f}",
        "First call, s": "{inductor[first_s]:.1f} / {fusewright[first_s]:.1f}",
        "Peak, GiB": "{inductor[peak_gib]:.2f} / {fusewright[peak_gib]:.2f}",
    }
    return markdown(side_by_side(load, "models_gpu", "models_cpu"), columns)


def vision(load: Load) -> str:
    rows = [
        row | {side: row[f"{side}_us"] / 1e3 for side in ("inductor", "fusewright")}
        for row in rows_of(load, "vision_gpu", "vision_cpu")
    ]
    columns = {
        "Network": "{label}",
        "On": "{device}",
        "Inductor, ms": "{inductor:.1f}",
        "fusewright, ms": "{fusewright:.1f}",
        "Speed-up": "{speedup_over_inductor:.2f}",
    }
    return markdown(rows, columns)


def _spread(kinds: dict[str, list[float]]) -> str:
    rows = (
        {"kind": kind, "count": len(x), "low": min(x), "high": max(x)}
        | {"mean": statistics.geometric_mean(x), "median": statistics.median(x)}
        for kind, x in kinds.items()
    )
    columns = {"Kind": "{kind}", "Cases": "{count}", "Mean speed-up": "{mean:.2f}"}
    return markdown(rows, columns | {"Median": "{median:.2f}", "Range": "{low:.2f} to {high:.2f}"})


def programs(load: Load) -> str:
    prefixes = {
        "Convolutions": ("conv1d", "conv2d", "conv3d", "bilinear"),
        "Depthwise and separable 2-d convolutions": ("depthwise", "separable"),
        "Transposed 2-d and 3-d convolutions": ("transposed",),
        "Pooling": ("max_pool", "average_pool", "adaptive_pool"),
        "Matrix products": ("linear", "batched", "matmul"),
        "Blocks of well-known networks": ("",),
    }
    kinds: dict[str, list[float]] = {kind: [] for kind in (*prefixes, "**All**")}
    for name, row in load("programs_gpu").rows.items():
        kind = next(kind for kind, starts in prefixes.items() if name.startswith(starts))
        for heading in (kind, "**All**"):
            kinds[heading].append(row["speedup_over_inductor"])
    return _spread(kinds)


def products(load: Load) -> str:
    kinds = defaultdict(list)
    for name, row in load("products_gpu").rows.items():
        if not name.startswith("attention"):
            _, dtype, *transposed = name.split("/")
            kinds[dtype + ", transposed weight" * len(transposed)].append(row["speedup"])
    return _spread(kinds)


def tiles(load: Load) -> str:
    kinds = defaultdict(list)
    titles = {"y": "A layer", "dx": "Its input's gradient", "dw": "Its weight's gradient"}
    for name, row in load("tiles_gpu").rows.items():
        layer, product, *_ = name.split("/")
        if "main_loop" in row:
            kinds["The main loop alone, always in tiles"].append(row["main_loop"])
        elif layer.startswith("experts"):
            kinds["The six products of a layer of experts"].append(row["speedup"])
        else:
            kinds[f"{titles.get(product, 'SwiGLU')}, with its epilogue"].append(row["speedup"])
    return _spread(kinds)


def attention(load: Load) -> str:
    result = load("products_gpu")
    rows = [
        row
        | {"sizes": name.split("/")[1].replace("x", " x ")}
        | {"share": row["rate"] / result.conditions["copy rate, GB/s"]}
        for name, row in result.rows.items()
        if name.startswith("attention")
    ]
    columns = {
        "Batch x cached tokens x head width": "{sizes}",
        "PyTorch, µs": "{library_us:.1f}",
        "fusewright, µs": "{fusewright_us:.1f}",
        "Share of the copy rate": "{share:.0%}",
    }
    return markdown(rows, columns)


def workloads(load: Load) -> str:
    results = {name: load(name) for name in ("kernels_gpu", "kernels_cpu", "huge_pages_cpu")}
    rows = [
        {"label": label(case)} | {name: x.rows[case] for name, x in results.items()}
        for case in results["kernels_gpu"].rows
    ]
    rows.append({"label": "**Mean**"} | {name: x.mean for name, x in results.items()})
    columns = {
        "Workload": "{label}",
        "GPU share: Inductor": "{kernels_gpu[inductor_share]:.0%}",
        "GPU share: fusewright": "{kernels_gpu[fusewright_share]:.0%}",
        "CPU speed-up": "{kernels_cpu[speedup_over_inductor]:.2f}",
        "With huge pages for both": "{huge_pages_cpu[speedup_over_inductor]:.2f}",
    }
    return markdown(rows, columns)


def variations(load: Load) -> str:
    titles = {
        "dynamic_gpu": "GPU, sizes not known when compiling",
        "others_gpu": "GPU, 42 other functions",
        "no_reuse_cpu": "CPU, huge pages for both, and no reuse of outputs",
        "in_cache_cpu": "CPU, data of at most 1 MiB",
        "in_cache_bfloat16_cpu": "The same in bfloat16",
    }
    rows = []
    for name, title in titles.items():
        result, on_gpu = load(name), name.endswith("gpu")
        key = "fusewright_share" if on_gpu else "speedup_over_inductor"
        form, unit = (".0%", "of the copy rate") if on_gpu else (".2f", "times Inductor's speed")
        worst = min(result.rows.values(), key=lambda row: row[key])
        mean, low = f"{result.mean[key]:{form}} {unit}", f"`{worst['name']}` {worst[key]:{form}}"
        rows.append({"title": title, "mean": mean, "low": low})
    return markdown(rows, {"Variation": "{title}", "Mean": "{mean}", "Lowest": "{low}"})


def sweep(load: Load) -> str:
    result = load("sweep_gpu")
    worst = min(result.rows.values(), key=lambda row: row["fusewright_share"])
    columns = {
        "Cases": "{count}",
        "Mean share: Inductor": "{inductor_share:.0%}",
        "Mean share: fusewright": "{fusewright_share:.0%}",
        "fusewright's lowest": "`{worst[name]}` {worst[fusewright_share]:.0%}",
    }
    return markdown([result.mean | {"count": len(result.rows), "worst": worst}], columns)


def few_rows(load: Load) -> str:
    sizes: dict[tuple[int, int], Row] = defaultdict(dict)
    for name, row in load("few_rows_gpu").rows.items():
        function, rows, length = name.split("/")
        cell = "{inductor_us:.2f} / {fusewright_us:.2f}".format_map(row)
        sizes[int(length), int(rows)] |= {"sizes": f"{rows} x {int(length):,}", function: cell}
    columns = {"Rows x length": "{sizes}", "Softmax": "{softmax}", "RMS norm": "{rmsnorm}"}
    columns |= {"Layer norm": "{layernorm}", "Sum": "{sum}"}
    return markdown((sizes[key] for key in sorted(sizes)), columns)


def moe(load: Load) -> str:
    steps = "dispatch with its map", "dispatch without it", "combine", "combine backward"
    sizes: dict[str, Row] = defaultdict(dict)
    for name, row in load("moe_gpu").rows.items():
        shape, step = name.split("/")
        cell = f"{row['us']:.3g}" + (f" ({row['share']:.0%})" if "share" in row else "")
        sizes[shape] |= {"sizes": shape.replace("x", " x "), step: cell}
    columns = {step.capitalize(): f"{{{step}}}" for step in steps}
    return markdown(sizes.values(), {"Tokens x experts x width x top-k": "{sizes}"} | columns)


def cliffs(load: Load) -> str:
    rows = []
    for suffix, device in DEVICES.items():
        cases = load(f"cliffs_{suffix}").rows.values()
        worst = sorted(cases, key=lambda row: -row["ratio"])[:3]
        form = "`{name}` {fusewright_us:,.1f} µs against {eager_us:,.1f}"
        slowest = ", ".join(map(form.format_map, worst))
        median = statistics.median(1 / row["ratio"] for row in cases)
        rows.append({"device": device, "count": len(cases), "median": median, "slowest": slowest})
    columns = {"On": "{device}", "Cases": "{count}", "Median speed-up over eager": "{median:.2f}"}
    return markdown(rows, columns | {"Furthest behind eager": "{slowest}"})


def startup(load: Load) -> str:
    titles = {
        "bert": "BERT-base inference",
        "gpt2": "GPT-2 training",
        "smollm2": "SmolLM2 decoding",
    }
    rows = []
    for row in side_by_side(load, "startup_gpu", "startup_decoding_gpu", "startup_cpu"):
        clock = "wall" if row["device"] == "GPU" else "processor"
        seconds = {
            f"{side}_{process}": row[side].get(f"{process}_{clock}_s")
            for side in ("dynamo", "inductor", "fusewright")
            for process in ("first", "second")
        }
        rows.append(seconds | {"title": titles[row["name"]], "device": row["device"]})
    columns = {
        "Model": "{title}",
        "On": "{device}",
        "Dynamo alone, s": "{dynamo_first:.1f}",
        "First process, s": "{inductor_first:.1f} / {fusewright_first:.1f}",
        "Second process, s": "{inductor_second:.1f} / {fusewright_second:.1f}",
    }
    return markdown(rows, columns)


def first_calls(load: Load) -> str:
    names = {"GPU": "kernels_gpu", "CPU": "kernels_cpu"}
    rows = [load(name).summary["median"] | {"device": device} for device, name in names.items()]
    columns = {"On": "{device}", "Inductor, s": "{inductor_first_s:.2f}"}
    return markdown(rows, columns | {"fusewright, s": "{fusewright_first_s:.2f}"})


def slower(load: Load) -> str:
    comparisons = {
        "models_gpu": ("[Whole models](#whole-models)", "Inductor"),
        "models_cpu": ("[Whole models](#whole-models)", "Inductor"),
        "decode_gpu": ("[Decoding](#decoding)", "Inductor"),
        "decode_cpu": ("[Decoding](#decoding)", "Inductor"),
        "vision_gpu": ("[Convolutional networks](#convolutional-networks)", "Inductor"),
        "vision_cpu": ("[Convolutional networks](#convolutional-networks)", "Inductor"),
        "programs_gpu": ("[Small programs](#small-programs)", "Inductor"),
        "tiles_gpu": ("[Products of many rows](#products-of-many-rows)", "PyTorch"),
        "products_gpu": ("[Single products and attention](#products-of-few-rows)", "PyTorch"),
        "kernels_gpu": ("[Memory-bound functions](#memory-bound-functions)", "Inductor"),
        "sweep_gpu": ("[Rows of any length](#rows-of-any-length)", "Inductor"),
    }
    rows = []
    for name, (title, peer) in comparisons.items():
        speeds = sorted(
            (row[key], case)
            for case, row in load(name).rows.items()
            for key in ("speedup", "speedup_over_inductor")
            if key in row
        )
        if behind := [f"`{case}` {speed:.2f}" for speed, case in speeds if speed < BEHIND]:
            about = {"title": title, "device": DEVICES[name[-3:]], "peer": peer}
            count = f"{len(behind)} of {len(speeds)}"
            rows.append(about | {"count": count, "worst": ", ".join(behind[:3])})
    columns = {"Benchmark": "{title}", "On": "{device}", "Beside": "{peer}", "Slower": "{count}"}
    return markdown(rows, columns | {"Lowest speed-ups": "{worst}"})


TABLES: dict[str, Table] = {
    "slower": slower,
    "models": models,
    "decode": plain(
        "decode_gpu decode_cpu",
        {
            "Model": "{label}",
            "On": "{device}",
            "Inductor, ms": "{inductor_ms:.2f}",
            "fusewright, ms": "{fusewright_ms:.2f}",
            "Speed-up": "{speedup:.2f}",
            "Share of memory's speed": "{share:.0f}%",
            "First call, s": "{inductor_first_s:.0f} / {fusewright_first_s:.0f}",
        },
    ),
    "generation": plain(
        "generation_cpu",
        {"Case": "{label}", "Eager, ms": "{eager_ms:.1f}", "fusewright, ms": "{fusewright_ms:.1f}"},
    ),
    "embedding": plain(
        "embedding_cpu",
        {
            "Batch x tokens": "{name}",
            "Eager, ms": "{eager_ms:.1f}",
            "Inductor, ms": "{inductor_ms:.1f}",
            "ONNX Runtime, ms": "{onnxruntime_ms:.1f}",
            "fusewright, ms": "{fusewright_ms:.1f}",
        },
    ),
    "vision": vision,
    "programs": programs,
    "loss": plain(
        "loss_gpu",
        {
            "Inductor, ms": "{inductor_ms:.1f}",
            "fusewright, ms": "{fusewright_ms:.1f}",
            "Inductor's peak, GiB": "{inductor_gib:.2f}",
            "fusewright's peak, GiB": "{fusewright_gib:.2f}",
        },
    ),
    "tiles": tiles,
    "tile_blocks": plain(
        "tile_blocks_gpu",
        {
            "Block": "{label}",
            "Inductor, µs": "{inductor_us:,.0f}",
            "fusewright, µs": "{fusewright_us:,.0f}",
            "Speed-up": "{speedup_over_inductor:.2f}",
        },
    ),
    "flex": plain(
        "flex_gpu",
        {
            "Mask": "{label}",
            "Device time, ms": "{inductor_device_ms:.2f} / {fusewright_device_ms:.2f}",
            "Speed-up": "{device_speedup:.2f}",
            "By the clock, ms": "{inductor_ms:.2f} / {fusewright_ms:.2f}",
            "Peak, MiB": "{inductor_mib:.0f} / {fusewright_mib:.0f}",
        },
    ),
    "flex_cpu": plain(
        "flex_cpu",
        {
            "Mask": "{label}",
            "Time, ms": "{inductor_ms:.0f} / {fusewright_ms:.0f}",
            "Speed-up": "{speedup:.2f}",
            "Peak, MiB": "{inductor_mib:.1f} / {fusewright_mib:.1f}",
        },
    ),
    "products": products,
    "attention": attention,
    "workloads": workloads,
    "variations": variations,
    "sweep": sweep,
    "few_rows": few_rows,
    "moe": moe,
    "cliffs": cliffs,
    "startup": startup,
    "first_calls": first_calls,
    "host_time": plain(
        "host_time_gpu host_time_cpu",
        {
            "Called through": "{label}",
            "On": "{device}",
            "µs": "{host_us:.1f}",
            "Eager, µs": "{eager_us:.1f}",
        },
    ),
}
SUMMARIES = {"slower"}
"""Tables that only point to others, and so name no commands."""
