"""Forge stores at random, and use each in every way, in a process whose memory is capped.

    python -m tests.storage.durability.fuzz FIRST_SEED CASES [encoded | edited]

A case may work or raise a `ReplayStoreError`. Another exception, a crash or a hang is a fault.
"""

import contextlib
import faulthandler
import json
import pickle
import random
import resource
import shutil
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.storage.format import records
from replaystore.storage.format.root import Root
from replaystore.storage.format.root_file import RootFile
from replaystore.storage.log import changes
from replaystore.storage.media import pictures
from replaystore.storage.sources.folder import Folder
from replaystore.storage.store import Store
from replaystore.transfer.rescue import rescue
from tests.storage.durability import forging
from tests.storage.durability.episodes import ENCODED_OPTIONS, OPTIONS, encoded_episode, episode, shrink_shards

MEMORY = 3 << 30
SECONDS_A_CASE = 120
NUMBERS = [0, 1, 2, 3, 7, 16, 255, -1, -2, 2**16, 2**20, 2**24, 2**28, 2**31, 2**32, 2**40, 2**56, 2**62, 2**63 - 1]
NUMBERS += [-(2**63)]
TEXTS = ["", "..", "../../x", "/etc", "a\0b", "\ud800", "x" * 300, "rewards", "observations", "actions", "_episodes"]
TEXTS += ["state", "step", "raw", "zstd", "bool", "float16", "uint64", "object", "train", "(2,)f8", "S999999999999"]
TEXTS += ["string", "text", "png", "jpeg", "video", "video:codec=av1", "video:crf=²", "jpeg:quality=0", "uint16"]
OTHERS = [
    None,
    True,
    0.5,
    5e-324,
    1e308,
    float("nan"),
    float("inf"),
    2**64,
    10**400,
    [],
    {},
    [[]],
    [2**20] * 3,
    {"": {}},
]


def number_near(rng, value):
    near = [value + 1, value - 1, value * 2, value // 2, value + rng.randint(-40, 40), value << rng.randint(2, 30)]
    return max(min(rng.choice(near if rng.random() < 0.6 else NUMBERS), 2**63 - 1), -(2**63))


def places_in(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def mutate(rng, tree):
    parent, key = rng.choice(list(places_in(tree)))
    value, dice = parent[key], rng.random()
    if dice < 0.08:
        del parent[key]
    elif dice < 0.16 and isinstance(parent, dict):
        parent[rng.choice(TEXTS)] = parent.pop(key)
    elif dice < 0.16:
        parent.append(value)
    elif dice < 0.8 and isinstance(value, int | str):
        parent[key] = number_near(rng, value) if isinstance(value, int) else rng.choice(TEXTS)
    else:
        parent[key] = json.loads(json.dumps(rng.choice(OTHERS + NUMBERS + TEXTS)))


def forge_root(rng, store):
    forging.edit_root(store, lambda state: [mutate(rng, state) for _ in range(rng.choice([1, 1, 2]))])


def forge_cache(rng, store):
    forging.edit_document(store / "_cache/zarr.json", lambda attributes: mutate(rng, attributes["train"]))


def forge_statistics(rng, store):
    plain = rs.open(store).stored_stats("saved").to_dict()
    mutate(rng, plain)
    with Store(Folder(str(store)), False, forging.root_of(store), exist_ok=True).commit() as commit:
        commit.save_statistics("saved", json.dumps(plain).encode())


def forge_metadata(rng, store):
    root = forging.root_of(store)
    row = rng.randrange(root.first.episodes, root.end.episodes)
    start, size = forging.read_record(store, "/_episodes", row)[[records.FIRST_BYTE, records.BYTES]].tolist()
    text = rng.choice([b"[1]", b"null", b"{}", b"\xff\xfe", b'{"":NaN}', b"[" * size, b'{"a":"\xc3"}']).ljust(size)[
        :size
    ]
    forging.write_bytes(store, "/_metadata", start, text)
    forging.edit_record(store, "/_episodes", row, {records.METADATA_CHECKSUM: records.checksum([text])})


def forge_index(rng, store):
    root = forging.root_of(store)
    array = rng.choice([*root.layouts, *["observations/image"] * 5])
    layout = root.layouts[array]
    file = store / layout.key(rng.choice(layout.shards(*root.extent(array))))
    index = np.fromfile(file, np.int64, layout.index_bytes // 8)
    for at in rng.sample(range(len(index)), rng.choice([1, 2])):
        index[at] = rng.choice([number_near(rng, int(index[at])), index[at - 2]])
    forging.overwrite(file, 0, index.tobytes())


def forge_record(rng, store):
    array = rng.choice(["/_episodes"] * 4 + ["/_deleted"])
    row = rng.randrange(*forging.root_of(store).extent(array))
    record = forging.read_record(store, array, row).tolist()
    columns = rng.sample(range(1, len(record)), rng.choice([1, 1, 2]))
    forging.edit_record(store, array, row, {column: number_near(rng, record[column]) for column in columns})


def forge_length(rng, store):
    """An episode of very many steps that the table, the root and the last shards all agree on."""
    root: Root = forging.root_of(store)
    if rng.random() < 0.5:  # shards so large that few files would be needed
        rows = 2 ** rng.choice([12, 16, 20, 24])
        layouts = {name: replace(root.layouts[name], chunk_rows=rows, shard_rows=rows << 16) for name in root.fields}
        (store / "zarr.json").write_bytes(RootFile.of(replace(root, layouts=root.layouts | layouts)).data)
        more = 2 ** rng.choice([30, 40, 54])
    else:
        more = 2 ** rng.choice([8, 20, 26])
        for name in root.fields:
            layout = root.layouts[name]
            for shard in layout.shards(*root.extent(name)):
                shutil.copy(store / layout.key(shard), store / layout.key(shard + more // layout.shard_rows))
    try:
        before, last = (forging.read_record(store, "/_episodes", root.end.episodes - k).tolist() for k in (2, 1))
    except rs.ReplayStoreError:
        return
    forging.edit_record(store, "/_episodes", root.end.episodes - 2, {records.STEPS: before[records.STEPS] + more})
    forging.edit_record(
        store, "/_episodes", root.end.episodes - 1, {records.FIRST_STEP: last[records.FIRST_STEP] + more}
    )
    forging.edit_root(store, lambda state: state["end"].update(steps=root.end.steps + more))


def forge_without_root(rng, store):
    if rng.random() < 0.5:
        forge_record(rng, store)
    else:
        file = rng.choice(sorted(store.glob("*/zarr.json")))
        document = json.loads(file.read_bytes())
        attributes = document.pop("attributes")
        mutate(rng, attributes["field"] if "field" in attributes and rng.random() < 0.5 else document)
        file.write_text(json.dumps({"attributes": attributes, **document}))
        forging.edit_document(file, lambda attributes: None)
    (store / "zarr.json").unlink()


def forge_edited_root(rng, store):
    forging.edit_root(
        store, lambda state: mutate(rng, state[rng.choice(["field_edits"] * 3 + ["end", "first", "bytes"])])
    )


def forge_amendment(rng, store):
    array = rng.choice(["/_amendments", "/_amendment_details"] * 2 + ["doubled//checksums"])
    row = rng.randrange(*forging.root_of(store).extent(array))
    record = forging.read_record(store, array, row).tolist()
    column = rng.randrange(1, len(record))
    forging.edit_record(store, array, row, {column: number_near(rng, record[column])})
    if rng.random() < 0.2:
        (store / "zarr.json").unlink()


def forge_copy_of_edits(rng, store):
    forging.edit_document(store / "_episodes/zarr.json", lambda attributes: mutate(rng, attributes["field_edits"]))
    if rng.random() < 0.7:
        (store / "zarr.json").unlink()


def forge_encoded_root(rng, store):
    forging.edit_root(
        store, lambda state: mutate(rng, state[rng.choice(["bytes", "bytes", "fields", "options", "rows"])])
    )


def some_rows(rng, store, name=None):
    """An encoded field, an episode's row in the table, and its rows in that field."""
    root = forging.root_of(store)
    name = name or rng.choice(sorted(root.byte_extents))
    episode_row = rng.randrange(root.first.episodes, root.end.episodes)
    return name, episode_row, forging.rows_of(store, name, episode_row)


def forge_file_index(rng, store):
    name, episode_row, rows = some_rows(rng, store)
    column = rng.randrange(1, records.INDEX_COLUMNS)
    value = number_near(rng, int(forging.read_index(store, name, rows[0])[column]))
    for row in rng.choice([rows, [rng.choice(rows)]]):
        values = forging.read_index(store, name, row)
        values[column] = value
        forging.write_index(store, name, row, values)
    if rng.random() < 0.3:  # an array that is said to be long enough
        forging.edit_root(store, lambda state: state["bytes"].update({name: [0, 2 ** rng.choice([20, 28, 33])]}))
    elif 0 <= value < 2**20:
        with contextlib.suppress(rs.ReplayStoreError):
            forging.reseal(store, name, episode_row)


def scrambled(rng, data, start, stop):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8]) if stop > start else 0):
        data[rng.randrange(start, stop)] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(data)


def forge_file(rng, store):
    """A picture or a text, with changed bytes or cut short."""
    name, episode_row, rows = some_rows(rng, store, rng.choice(["observations/image"] * 3 + ["words"]))
    data = forging.read_file(store, name, rows[0])
    if name != "words" and rng.random() < 0.5:
        data = pictures.encode(episode(0)["observations"]["image"][0], rs.Jpeg())
    data = scrambled(rng, data, 0, len(data)) if rng.random() < 0.8 else data[: rng.randrange(len(data) + 1)]
    forging.replace_files(store, name, episode_row, data)


def forge_clip(rng, store):
    """Changed bytes in the packet table, in its header, in the packets, or in the mp4 boxes around them."""
    name, episode_row, rows = some_rows(rng, store, "observations/camera")
    clip = forging.read_file(store, name, rows[0])
    table = len(clip) - int.from_bytes(clip[-4:])
    boxes = clip.index(b"moov")
    start, stop = rng.choice([(table, len(clip)), (table + 8, table + 40), (boxes - 100, boxes), (boxes, table)])
    clip = scrambled(rng, clip, start, stop)
    if stop <= table:
        clip = forging.with_table(clip, lambda stream, packets: None)
    forging.replace_files(store, name, episode_row, clip, range(len(rows)))


ENCODED_FORGERIES = [forge_encoded_root, forge_file_index, forge_clip] * 3 + [forge_file] * 2 + [forge_without_root]
EDITED_FORGERIES = [forge_edited_root, forge_amendment] * 3 + [
    forge_copy_of_edits,
    forge_root,
    forge_record,
    forge_cache,
]
FORGERIES = [forge_root] * 8 + [forge_record] * 4 + [forge_index] * 3
FORGERIES += [forge_cache, forge_statistics, forge_metadata, forge_length, forge_without_root]
READINGS = [
    list,
    repr,
    lambda data: data.table(),
    lambda data: changes(view_of(data).snapshot),
    lambda data: data.stats(quantiles=[0.5]),
    lambda data: data.stored_stats(),
    lambda data: rs.Normalizer(data.stored_stats("saved"))(data[0]),
    lambda data: pickle.loads(pickle.dumps(data[::-1])).fingerprint,
    lambda data: data.split("train").latest(steps=9).refresh().ids,
    lambda data: [rs.Transitions(data, n_step=3, history=2, normalize=True, seed=0).sample(64)],
    lambda data: [rs.Windows(data, steps=2, pad=(1, 1), seed=0).sample(64)],
    lambda data: rs.Prioritized(rs.Transitions(data, seed=0)).sample(8),
    lambda data: rs.returns_to_go(data),
    lambda data: data.partition({"a": 0.6, "b": 0.4}, along="time")["b"].fingerprint,
]


def exercise(store, rng, make):
    def attempt(action, *arguments):
        with contextlib.suppress(rs.ReplayStoreError):
            return action(*arguments)

    def count(path):
        """`verify` decodes no file, so it passes one that was invalid when it got its checksum."""
        return len(list(rs.open(path)) if make is not encoded_episode else rs.open(path))

    found, data = attempt(rs.verify, store), attempt(rs.open, store)
    if found:
        assert count(store) == found.sound_episodes
    if data is not None and make is encoded_episode:
        attempt(lambda: data.partition({"a": 0.6, "b": 0.4}, along="time")["b"].save(store.with_name("pieces")))
    for reading in READINGS if data is not None else ():
        attempt(reading, data)
    attempt(lambda: list(rs.open(store, version=rng.randrange(20 if make is edited_episode else 8))))
    if rng.random() < 0.3 and (rescued := attempt(rescue, store, store.with_name("rescued"))) is not None:
        assert count(store.with_name("rescued")) == rescued.sound_episodes
    if (writer := attempt(lambda: rs.append(store, sync=False))) is not None:
        if (new := attempt(lambda: writer.add_episode(**make(99)))) is not None:
            assert rs.open(store).select([new])[0]["metadata"] == {"tag": 99}
        if make is edited_episode:
            attempt(lambda: writer.update([5, 6], {"seen": True}, split="other"))
            attempt(lambda: writer.trim(5, 1))
            attempt(lambda: writer.add_field("more", lambda found: np.ones(len(found["rewards"])), fields="rewards"))
            attempt(lambda: writer.rename_field("doubled", "twice"))
        attempt(writer.close)


def edited_episode(tag):
    return episode(tag) | {"doubled": 2 * episode(tag)["rewards"]}


def edit(writer):
    """Afterwards the store takes an `edited_episode`."""
    writer.add_field("words", lambda found: ["go"] * len(found["rewards"]))
    writer.trim(6, 1, -1)
    writer.update([3, 5, 6], {"note": "checked"}, split="test")
    writer.add_field("twice", lambda found: 2 * found["rewards"])
    writer.rename_field("twice", "doubled")
    writer.drop_field("words")
    writer.add_episode(**edited_episode(7))
    writer.update(7, terminated=False)


def originals(folder, compression, make):
    with pytest.MonkeyPatch.context() as patch:
        shrink_shards(patch)
        for name, options in {"plain": {}, "ring": {"keep_episodes": 4}}.items():
            with rs.create(folder / name, sync=False, **compression, **options) as writer:
                for tag in range(7):
                    writer.add_episode(**(episode if make is edited_episode else make)(tag))
                writer.delete(4)
                writer.save_stats("saved", writer.dataset().stats("observations/state", quantiles=[0.5]))
                if make is edited_episode:
                    edit(writer)
            yield folder / name


def main(first, cases, kind="plain"):
    compression, make, forgeries = {
        "plain": (OPTIONS, episode, FORGERIES),
        "encoded": (ENCODED_OPTIONS, encoded_episode, ENCODED_FORGERIES),
        "edited": (OPTIONS, edited_episode, EDITED_FORGERIES),
    }[kind]
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    faulthandler.enable()
    failures = 0
    with tempfile.TemporaryDirectory() as name:
        stores, case = list(originals(Path(name), compression, make)), Path(name) / "case"
        for seed in range(first, first + cases):
            rng = random.Random(seed)
            store, forge = shutil.copytree(rng.choice(stores), case / "store"), forgeries[seed % len(forgeries)]
            print("case", seed, forge.__name__, flush=True)
            faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
            forge(rng, store)
            try:
                exercise(store, rng, make)
                assert {entry.name for entry in case.iterdir()} <= {"store", "rescued", "pieces"}
            except Exception:
                failures += 1
                print(f"FAULT in case {seed}", traceback.format_exc(limit=-4), sep="\n", flush=True)
            shutil.rmtree(case)
    print(f"{cases} cases, {failures} faults")
    return failures


if __name__ == "__main__":
    sys.exit(min(main(*map(int, sys.argv[1:3]), *sys.argv[3:]), 1))
