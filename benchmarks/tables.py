"""Which results docs/performance.md shows, with their goals. Each function yields a table, from its head down."""

from benchmarks.goals import HEAD, at_least, at_most, figure

SAMPLE = "replaystore sample"
BATCHES = "replaystore batches"
SB3 = "Stable-Baselines3"
CONTESTANTS = (SAMPLE, BATCHES, "floor", "NumPy a[idx]", "cpprb", SB3, "TorchRL", "flashbax", "d3rlpy", "Minari")
WARM = ("states.transitions", "states.three_steps", "states.hindsight", "states.windows", "states.priorities")
TABLES = {}  # each table's function, and the sections whose results are its arguments


def table(*sections):
    def register(function):
        TABLES[function] = sections
        return function

    return register


def ratios(cases, above, below):
    return [times[above] / times[below] for times in cases]


def warm_cases(transitions, three_steps, hindsight, windows, priorities):
    return {
        "256 transitions": transitions["256"],
        "256 of 3 steps": three_steps,
        "256 with hindsight": hindsight,
        "64 windows of 64": windows,
        "256 prioritised, with update": priorities,
    }


@table(*WARM)
def warm(*results):
    cases = warm_cases(*results)
    yield ["µs a batch", *cases]
    for name in CONTESTANTS:
        yield [name, *(times.get(name) for times in cases.values())]


@table(*WARM, "steps.cost", "derived.cost")
def sampling(transitions, three_steps, hindsight, windows, priorities, steps, derived):
    plain = transitions["256"]
    yield HEAD
    yield at_least("`sample(256)`, speed over cpprb", plain["cpprb"] / plain[SAMPLE], goal=2)
    yield at_least("`batches(256)`", plain["cpprb"] / plain[BATCHES], goal=4)
    yield at_least("`take` of 256", plain["cpprb"] / plain["replaystore take"], goal=2)
    after = plain["cpprb after add"] / plain["replaystore after refresh"]
    yield at_least("The first batch after a `refresh`", after, goal=2)
    yield figure("With cpprb's caches as cold", plain["cpprb after refresh"] / plain["replaystore after refresh"])
    yield at_least("Prioritised, with update", priorities["cpprb"] / priorities[SAMPLE], goal=4)
    yield at_least(f"3 steps, speed over {SB3}", three_steps[SB3] / three_steps[SAMPLE], goal=5)
    yield at_least("Hindsight", hindsight[SB3] / hindsight[SAMPLE], goal=10)
    yield at_least("With a `terminated_fn`", hindsight[SB3] / hindsight["replaystore with terminated_fn"], goal=8)
    yield at_least("Windows, speed over TorchRL", windows["TorchRL"] / windows[SAMPLE], goal=8)
    normalised = (plain[name] / plain[f"{name}, normalised"] for name in (SAMPLE, BATCHES))
    yield at_least("Normalised `sample`; `batches`, speed over plain", *normalised, goal=0.8)
    yield at_most("`rs.deltas`, cost over plain", max(ratios(derived.values(), "deltas", "plain")), goal=1.3)
    yield at_most(
        "`Steps` and `Sequences`, cost over `Windows`", max(ratios(steps.values(), "ours", "windows")), goal=1
    )


@table("writing.appending", "writing.recording", "rollouts.adding", "scale.growth", "edits.run")
def writing(appending, recording, rollouts, growth, edits):
    yield HEAD
    yield at_least(
        "Unsynced append, speed over Minari", appending["Minari"] / appending["replaystore, unsynced"], goal=2
    )
    synced = appending["replaystore, synced"]
    yield at_least("Synced append, speed over zarr-python", appending["zarr-python"] / synced, goal=5)
    yield figure("Its ms; the floor's", synced / 1e3, appending["floor, synced"] / 1e3)
    yield at_least(f"`Recorder.step`, speed over {SB3}", recording[SB3] / recording["replaystore"], goal=1)
    one, five = ratios(rollouts.values(), "add_rollouts", "cpprb")
    yield at_most("100,000 rollouts of one step, cost over cpprb", one, goal=10)
    yield at_most("Of five steps", five, goal=3)
    yield at_most("`refresh` with one new episode, ms", growth["refresh at 100"] / 1e3, goal=0.3)
    grown = (growth[f"{job} at 100000"] / growth[f"{job} at 100"] for job in ("append", "refresh"))
    yield at_most("Append; `refresh` at 100,000 episodes, cost over 100", *grown, goal=1.5)
    costs = edits["100000"].values()
    yield at_most("`update`, `trim` or `rename_field`, ms", max(cost["ms"] for cost in costs), goal=20)
    yield at_most("kB written", max(cost["kB"] for cost in costs), goal=100)
    opening, sample = (
        [edits[use][kind] / edits[use]["plain"] for kind in ("updates", "trims")] for use in ("open", "sample")
    )
    yield at_most("`rs.open` after 100,000 updates; trims, cost over none", *opening, goal=1.3)
    yield at_most("`sample` after them", *sample, goal=1.3)


@table("online.newest_step", "online.priorities", "online.many", "online.stable_baselines")
def online(plain, prioritized, many, buffers):
    yield HEAD
    yield at_least("One environment, speed over cpprb", *ratios(plain.values(), "cpprb", "replaystore"), goal=1.5)
    yield at_least("With priorities", *ratios(prioritized.values(), "cpprb", "replaystore"), goal=1.5)
    yield at_most("1,024 environments, cost over cpprb", *ratios(many.values(), "replaystore", "cpprb"), goal=1.5)
    yield at_most(f"Over {SB3}", *ratios(many.values(), "replaystore", SB3), goal=1)
    yield figure(
        "`rs.sb3.ReplayBuffer.add`; `sample`, cost over its own", *ratios(buffers.values(), "replaystore", SB3)
    )


@table("pixels.atari", "pixels.rgb", "video.sampling", "video.moving")
def cameras(atari, rgb, video, moving):
    stacks = atari["microseconds"]
    windows = rgb["microseconds"]
    rate = video["items a second"]
    yield HEAD
    yield at_least("Atari stacks, speed over TensorStore", stacks["TensorStore"] / stacks[SAMPLE], goal=4)
    yield at_least("Over h5py", stacks["h5py"] / stacks[SAMPLE], goal=4)
    yield figure("Compression ratio: ours; TensorStore; h5py", *atari["compression"].values())
    yield at_least("RGB windows, speed over TensorStore", windows["TensorStore"] / windows[SAMPLE], goal=2)
    yield at_least("LeRobot's own video, speed over LeRobot", rate["kept"] / rate["LeRobot"], goal=1.5)
    yield at_least("`rs.Video()`", rate["recorded"] / rate["LeRobot"], goal=3)
    yield at_most("Its size over LeRobot's", video["size"], goal=1.25)
    yield at_least("Its PSNR; LeRobot's, dB", video["PSNR"]["recorded"], video["PSNR"]["LeRobot"], goal=38)
    yield at_most("A converted store's size over its source's", moving["size"], goal=1.05)
    speeds = {name: moving["seconds"]["cp and sync"] / seconds for name, seconds in moving["seconds"].items()}
    ours = (speeds[name] for name in ("convert", "save", "merge"))
    yield at_least("`convert`; `save`; `merge`, speed over `cp -r` and `sync`", *ours, goal=0.5)
    yield figure("`cp -r` alone", speeds["cp"])
    yield figure("A random frame from a URL: stored kB; fetched kB; requests", *moving["frame"].values())


@table("takes.long_take", "takes.kills")
def takes(take, kills):
    yield HEAD
    yield at_most("A step's 99th percentile; the last step, ms", take["99th percentile ms"], take["last ms"], goal=5)
    yield at_most("Peak MB", take["peak MB"], goal=500)
    yield at_most("Wrong frames; steps that waited", take["wrong frames"], take["waits"], goal=0)
    yield at_most("Most seconds lost in 200 kills", kills["seconds lost"], goal=1)
    yield at_most("Stores left wrong", kills["wrong stores"], goal=0)


@table("cold.exact", "cold.blocks", "cold.mixing", "cold.moments", "scale.ten_million", "scale.start_up")
def large(exact, blocks, mixing, moments, ten_million, start_up):
    yield HEAD
    yield at_least("Cold exact shuffling, speed over `np.memmap`", exact[SAMPLE] / exact["np.memmap"], goal=10)
    speeds = ratios(blocks.values(), "replaystore", "plain 1 MiB reads")
    yield at_least("Cold blocks of states; frames, speed over plain reads", *speeds, goal=0.6)
    yield figure(
        "Episodes in 100 batches: exact; blocks", mixing["exact"]["100 batches"], mixing["blocks"]["100 batches"]
    )
    yield at_least("Warm statistics, speed over dask", moments["dask"] / moments["replaystore"], goal=2)
    yield at_most("Opening 10 million episodes and a sampler, seconds", ten_million["seconds"], goal=2)
    yield at_most("Peak MB", ten_million["megabytes"], goal=1000)
    cost = ten_million["sample at 10 million"] / ten_million["sample at 100"]
    yield at_most("`sample` there, cost over 100 episodes", cost, goal=3)
    yield at_most("A new process's first batch, seconds", start_up["first batch"], goal=1.5)
    yield at_most("`replaystore --help`, seconds", start_up["--help"], goal=0.3)


@table("sharing.run", "many_stores.sampling", "many_stores.copying", "cluster.run")
def sharing(cases, concat, copying, cluster):
    opening, first_batch, _, blocks, _, zipped, cached = cases
    yield HEAD
    yield figure("Opening a URL: requests; MB", opening["requests"], opening["bytes"] / 1e6)
    yield figure("With a first uniform batch", first_batch["requests"], first_batch["bytes"] / 1e6)
    yield figure("An epoch in blocks, with a 25 MB cache", blocks["requests"], blocks["bytes"] / 1e6)
    yield at_most(
        "Sampling a zip; a cached URL, cost over a folder", zipped["times_local"], cached["times_local"], goal=1.2
    )
    costs = concat["cost over one store"]
    yield at_most("A concat of 8, cost over one store", max(costs["8"].values()), goal=1.3)
    yield figure("Of 256", max(costs["256"].values()))
    speeds = (copying["cp and sync"] / copying[job] for job in ("merge, aligned", "transform of rewards"))
    yield figure("`merge`; `transform` of Atari, speed over `cp -r` and `sync`", *speeds)
    speedups = (cluster[name]["speedup"] for name in ("copy", "add_novelty"))
    yield figure("`transform` with two workers, speed over one: copying; computing", *speedups)
