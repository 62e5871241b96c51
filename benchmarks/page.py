"""From results to the tables and the chart of docs/performance.md. Each table replaces the one between its markers."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
BUFFERS = ("cpprb", "Stable-Baselines3", "TorchRL", "flashbax", "d3rlpy")
SAMPLE, BATCHES = "replaystore sample", "replaystore batches"
PACKAGES = (
    *("numpy", "numba", "zarr", "dask", "tensorstore", "h5py"),
    *("cpprb", "stable-baselines3", "torchrl", "flashbax", "d3rlpy", "minari"),
)


def number(value):
    return (
        ""
        if value is None
        else value
        if isinstance(value, str)
        else f"{value:,.0f}"
        if value >= 99.5
        else f"{value:.3g}"
    )


def table(head, rows):
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *(map(number, row) for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def warm_cases(results):
    return {
        "256 transitions": results["states.transitions"]["256"],
        "256 of 3 steps": results["states.three_steps"],
        "256 with hindsight": results["states.hindsight"],
        "64 windows of 64": results["states.windows"],
        "256 prioritised, with update": results["states.priorities"],
    }


def speedups(results):
    """Each goal: what, against whom, how many times faster we are, and how many times we aim to be."""
    plain, steps, goals, windows, priorities = warm_cases(results).values()
    appending, exact = results["writing.appending"], results["cold.exact"]
    atari, rgb = results["pixels.atari"], results["pixels.rgb"]

    def against(times, peers, ours=SAMPLE):
        fastest = min((peer for peer in peers if peer in times), key=times.get)
        return fastest, times[fastest] / times[ours]

    yield "`sample(256)`", *against(plain, BUFFERS), 2
    yield "`sample(256)`", *against(plain, ["NumPy a[idx]"]), 1
    yield "`batches(256)`", *against(plain, BUFFERS, BATCHES), 4
    yield "`batches(256)`", *against(plain, ["NumPy a[idx]"], BATCHES), 2
    yield "`sample(256)`, normalised", "not normalised", plain[SAMPLE] / plain[SAMPLE + ", normalised"], 0.8
    yield "`batches(256)`, normalised", "not normalised", plain[BATCHES] / plain[BATCHES + ", normalised"], 0.8
    yield "3 steps", *against(steps, BUFFERS), 2
    yield "3 steps", *against(steps, ["Stable-Baselines3"]), 5
    for peer in ("Stable-Baselines3", "TorchRL"):
        yield "Hindsight", *against(goals, [peer]), 10
    yield "Windows", *against(windows, ["TorchRL", "d3rlpy", "Minari"]), 8
    yield "Prioritised, with update", *against(priorities, ["cpprb"]), 1.5
    yield "Appending, unsynced", *against(appending, ["Minari"], "replaystore, unsynced"), 2
    yield "Appending, synced", *against(appending, ["zarr-python"], "replaystore, synced"), 5
    yield "`Recorder.step`", *against(results["writing.recording"], ["Stable-Baselines3"], "replaystore"), 1
    yield "Atari stacks", *against(atari["microseconds"], ["TensorStore"]), 2
    yield "Atari stacks", *against(atari["microseconds"], ["h5py"]), 4
    yield "Atari compression", "h5py", atari["compression"]["replaystore"] / atari["compression"]["h5py"], 1.5
    yield "RGB windows", *against(rgb["microseconds"], ["TensorStore", "h5py"]), 2
    yield "Cold, exact shuffling", "np.memmap", exact[SAMPLE] / exact["np.memmap"], 10
    for kind, rates in results["cold.blocks"].items():
        yield f"Cold blocks of {kind}", "plain 1 MiB reads", rates["replaystore"] / rates["plain 1 MiB reads"], 0.6
    yield "Statistics", *against(results["cold.moments"], ["dask"], "replaystore"), 2


def bounds(results):
    growth, large, start = (results[f"scale.{name}"] for name in ("growth", "ten_million", "start_up"))
    for job in ("append", "refresh"):
        label = f"Cost of `{job}` at 100,000 episodes over that at 100 ({number(growth[f'{job} at 100'])} µs)"
        yield label, growth[f"{job} at 100000"] / growth[f"{job} at 100"], 1.5
    yield "Seconds to open 10 million episodes and build a sampler on their train split", large["seconds"], 2
    yield "Peak MB of that process", large["megabytes"], 1000
    label = f"Cost of `sample(256)` at 10 million episodes over that at 100 ({number(large['sample at 100'])} µs)"
    yield label, large["sample at 10 million"] / large["sample at 100"], 3
    yield "Seconds from the start of a process to its first normalised batch", start["first batch"], 1.5
    yield "Seconds for `replaystore --help`", start["--help"], 0.3
    for row in results["sharing.run"]:
        if row["case"].endswith(("zip", "URL")):
            yield f"Cost of sampling a {row['case'].split(', ')[1]} over that of a folder", row["times_local"], 1.2


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{os.cpu_count()} cores of an {processor[1] if processor else platform.machine()} with {memory:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}.\n"
        + ", ".join(f"{name} {version(name)}" for name in PACKAGES)
        + "."
    )


def tables(results):
    cases, sweep, chunking = warm_cases(results), results["states.transitions"], results["pixels.chunking"]
    who = [SAMPLE, BATCHES, "floor", "NumPy a[idx]", *BUFFERS, "Minari"]
    pixels, kinds = [results["pixels.atari"], results["pixels.rgb"]], list(next(iter(chunking.values())))
    cold = [[f"Exact shuffling, transitions/s: {name}", rate] for name, rate in results["cold.exact"].items()]
    cold += [
        [f"Blocks of {k}, MB/s: {name}", rate]
        for k, rates in results["cold.blocks"].items()
        for name, rate in rates.items()
    ]
    cold += [[f"Statistics of 4 GB, warm, seconds: {name}", time] for name, time in results["cold.moments"].items()]
    writing = [[f"An episode of 1,000 steps: {name}", time] for name, time in results["writing.appending"].items()]
    writing += [[f"One step: {name}", time] for name, time in results["writing.recording"].items()]
    return {
        "machine": machine(),
        "speedups": table(
            ["", "Against", "Times as fast", "Goal", ""],
            [
                [what, whom, found, goal, "" if found >= goal else "**missed**"]
                for what, whom, found, goal in speedups(results)
            ],
        ),
        "bounds": table(
            ["", "Measured", "Goal", ""], [[*row, "" if row[1] <= row[2] else "**missed**"] for row in bounds(results)]
        ),
        "warm": table(
            ["µs a batch", *cases],
            [[name, *(case.get(name) for case in cases.values())] for name in [*who, "replaystore take"]],
        ),
        "sweep": table(
            ["µs a batch of", *sweep], [[name, *(times[name] for times in sweep.values())] for name in who[:-1]]
        ),
        "writing": table(["", "µs"], writing),
        "pixels": table(
            ["", "Atari, ms", "compression", "RGB, ms", "compression"],
            [
                [
                    name,
                    *(
                        x
                        for p in pixels
                        for x in (p["microseconds"][name] / 1000, p["compression"].get(name.split()[0]))
                    ),
                ]
                for name in pixels[0]["microseconds"]
            ],
        ),
        "chunking": table(
            ["Compression (µs to decode a chunk)", *kinds],
            [
                [name, *(f"{number(x['compression'])} ({number(x['microseconds'])})" for x in row.values())]
                for name, row in chunking.items()
            ],
        ),
        "cold": table(["", "Measured"], cold),
        "mixing": table(
            ["Distinct episodes", "In a batch of 256", "In 100 batches"],
            [[k, *v.values()] for k, v in results["cold.mixing"].items()],
        ),
        "sharing": table(
            ["", "Requests", "MB", "Share of the store"],
            [
                [r["case"], r["requests"], r["bytes"] / 1e6, r["share_of_store"]]
                for r in results["sharing.run"]
                if "requests" in r
            ],
        ),
        "cluster": table(
            ["`transform`, seconds", "One worker", "Two workers", "Times as fast"],
            [[name, *results["cluster.run"][name].values()] for name in ("copy", "add_novelty")],
        ),
    }


def chart(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.2), layout="constrained")
    cases = list(warm_cases(results).items())[:4]
    for axes, (title, times) in zip(figure.subplots(2, 2).flat, cases, strict=True):
        rates = {
            name: 1e6 / time
            for name, time in times.items()
            if name not in ("floor", "replaystore take") and "normalised" not in name
        }
        names = sorted(rates, key=rates.get)
        colours = ["#2563eb" if name.startswith("replaystore") else "#b6bdc8" for name in names]
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, [number(rates[name]) for name in names], padding=3, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.18 * max(rates.values())))
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, labelsize=9)
    figure.suptitle(
        "Batches per second: replaystore from mapped files, the others from RAM (Minari from disk)", fontsize=11
    )
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


def replace_table(name, content):
    before, rest = (DOCS / "performance.md").read_text().split(f"<!-- {name} -->")
    after = rest.split("<!-- end -->", 1)[1]
    (DOCS / "performance.md").write_text(f"{before}<!-- {name} -->\n{content}\n\n<!-- end -->{after}")


def write(results):
    for name, content in tables(results).items():
        replace_table(name, content)
    chart(results)
