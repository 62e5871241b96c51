"""Tables that are easy to misread. Each gives the right values, a warning or a refusal."""

import csv
import re
import tracemalloc
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaystore as rs
from replaystore.formats.builtin.tables import writer as table_writer
from replaystore.formats.containers import arrow, files
from replaystore.formats.log import ConversionLog
from tests.formats.makers import column, lerobot, said


@pytest.fixture
def read(tmp_path, convert):
    """Converts CSV text, an Arrow table through Parquet, or any source. Gives the store and its Python warnings."""

    def run(source, **options):
        if isinstance(source, str):
            (path := tmp_path / "log.csv").write_text(source)
            source = path
        elif isinstance(source, pa.Table):
            pq.write_table(source, path := tmp_path / "log.parquet")
            source = path
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            data = convert(source, **options)
        return data, " ".join(str(warning.message) for warning in caught)

    return run


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["last column", "middle column"])
@pytest.mark.parametrize(
    "notes",
    [{500: '"stuck'}, {1: '"stuck'}, {999: '"stuck'}, {500: '"stuck', 501: '"ok"'}, {500: '"', 700: '"'}],
    ids=str,
)
def test_a_stray_quote_is_refused_with_its_line(read, separator, order, notes):
    rows = [("obs", "action", "note"), *((str(n), "1", notes.get(n, "fine")) for n in range(1, 1001))]
    text = "".join(separator.join(row[n] for n in order) + "\n" for row in rows)
    with pytest.raises(rs.ReplayStoreError, match=f"Line {min(notes) + 1:,} of .* quote"):
        read(text, partial=True)


@pytest.mark.parametrize(
    ("cell", "text"),
    [("pick; place", None), ("a|b|c", None), ("a\tb", None), ('5" disk', None), (' "a,\n1, b" ', "a,\n1, b")],
)
def test_text_that_looks_like_syntax(read, cell, text):
    data, _ = read("obs,action,task\n" + "".join(f"{n}.5,1,{cell}\n" for n in range(40)))
    assert (data.num_steps, data[0]["metadata"]["task"]) == (40, text or cell)


@pytest.mark.parametrize("name", ["episode", "run"])
@pytest.mark.parametrize(
    "ids", [("1.1", "1.10"), ("01", "1"), ("1e2", "100"), ("1", "yes"), ("NA", "none"), (2**64 - 1, 2**64 - 2)], ids=str
)
def test_ids_are_labels(read, name, ids):
    frame = pd.DataFrame({name: np.repeat(np.array(ids, object), 2), "obs": 0.5, "action": 1})
    table = pa.table({name: np.repeat(np.array(ids), 2), "obs": [0.5] * 4, "action": [1] * 4})
    for source in (frame.to_csv(index=False), frame, table):
        data, _ = read(source, columns={} if name == "episode" else {"episode": name})
        assert [str(episode["metadata"]["episode"]) for episode in data] == list(map(str, ids))


def test_decimal_and_missing_ids(read):
    table = pa.table({"episode": [Decimal(10**20), Decimal(10**20 + 1)], "obs": [1, 2], "action": [3, 4]})
    assert len(read(table)[0]) == 2
    for source in (table.set_column(0, "episode", [["a", None]]), "episode,obs,action\na,1,3\n,2,4\n"):
        with pytest.raises(rs.ReplayStoreError, match="'episode' is blank in row 1"):
            read(source)


@pytest.mark.parametrize("labels", ["mean mean mean", "greedy mean greedy", "sum total total", "#1 #1 #2"])
def test_labels_that_look_like_totals_or_comments_are_data(read, labels):
    rows = [f"{label},{n},1,,,,\n" for n, label in enumerate(labels.split())]
    data, _ = read("policy,obs,action,a,b,c,d\n" + "".join(rows))
    assert column(data, "observations") == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("policy,obs,action,note\na,1,1,x\na,2,1,x\nAverage,1.5,1,\n", "labelled 'Average' (1 row)"),
        ("policy,obs,action\na,1,1\na,2,1\n#1,,\n", "start with '#' (1 row)"),
        ("policy,obs,action\na,NA,NA\na,1,1\na,2,1\n", "looks like data"),
    ],
)
def test_a_row_that_may_be_data_is_left_out_with_a_warning(read, text, warning):
    data, warned = read(text)
    assert column(data, "observations") == [[1, 2]]
    assert warning in warned


def test_large_integers(tmp_path, read):
    values = np.array([[2**53 + 1, 2**63 + 1], [5, 2**53 + 1]], np.uint64)
    with rs.create(None) as writer:
        writer.add_episode(observations=values, actions=values[:1, 1], counts=values[:1])
        rs.export(data := writer.dataset(), tmp_path / "a.csv")
    assert read(tmp_path / "a.csv")[0].fingerprint == data.fingerprint
    frame = pd.DataFrame(values.tolist(), columns=["obs_0", "obs_1"], dtype=object).assign(action=1)
    for source in (frame, frame.to_csv(index=False)):
        assert column(read(source)[0], "observations") == [values.tolist()]
    assert "rounds the integer on line 3" in read(f"obs,action\n0.5,1\n{2**53 + 1},1\n")[1]
    with pytest.raises(rs.ReplayStoreError, match="cannot be stored exactly"):
        read(f"obs_0,obs_1,action\n0.5,{2**53 + 1},1\n")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.filterwarnings("ignore:'done' is stored like any field")
def test_field_names_come_back(tmp_path, read, suffix):
    names = ["a", "a[0]", "b[", " c", "c ", "d  e", "f\ng", "%5B", "x", "next_x", "1", "g/[1]", "..", '"q";', "\0"]
    names += ["episode", "done", "first", "source_done"]
    attrs = {"column_names": {"observations": ["left  [m]", "1"], "episode": ["score"], "first": ["joint"]}}
    with rs.create(None, attrs=attrs) as writer:
        fields = {name: np.full((2, *[1] * (n % 2)), n) for n, name in enumerate(names)}
        writer.add_episode(observations=np.ones((3, 2)), actions=[1, 2], split="01", **fields)
        rs.export(data := writer.dataset(), tmp_path / f"a.{suffix}")
    back, warned = read(tmp_path / f"a.{suffix}")
    assert (list(back.fields), back.attrs["column_names"], warned) == (list(data.fields), attrs["column_names"], "")
    assert back.fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([[1, 2], [3, None]], [[1, 2], [3, np.nan]]),
        ([[1.5, 2], [3, None]], [[1.5, 2], [3, np.nan]]),
        ([[True], [None]], [[1], [np.nan]]),
        ([[[1], [2]], [None, [4]]], [[[1], [2]], [[np.nan], [4]]]),
    ],
)
def test_nulls_in_lists_are_nan(read, actions, expected):
    table = pa.table({"obs": [1, 2], "action": actions})
    for source in (table, pd.DataFrame(table.to_pydict())):
        data, warned = read(source)
        np.testing.assert_equal(column(data, "actions"), [expected])
        assert "'action' has nulls" in warned


def test_nulls_are_nan_for_readers_without_blank_rows():
    table = pa.table({"count": [1, None], "state": [{"arm": [1, 2]}, None]})
    found = arrow.arrays(table, notes := ConversionLog()).arrays
    np.testing.assert_equal([found["count"][:], found["state/arm"][:]], [[1, np.nan], [[1, 2], [np.nan, np.nan]]])
    assert len(notes.to_json()["warnings"]) == 2


def test_a_null_in_a_lerobot_table(tmp_path, read):
    lerobot(tmp_path / "robot", "v2.1", lengths=(2, 2))
    table = pq.read_table(path := tmp_path / "robot/data/chunk-000/episode_000000.parquet")
    pq.write_table(
        table.set_column(table.column_names.index("action"), "action", pa.array([[3], [None]], table["action"].type)),
        path,
    )
    data, warned = read(tmp_path / "robot", videos=False)
    np.testing.assert_equal(column(data, "actions"), [[[3], [np.nan]], [[2.5], [3.5]]])
    assert "'action' has nulls" in warned


@pytest.mark.parametrize(("ids", "lengths"), [([[0, 0], [0, 0]], [2, 2]), ([[0, 1], [1, 2]], [1, 2, 1])])
def test_parquet_files_as_runs_or_as_shards(tmp_path, read, ids, lengths):
    (folder := tmp_path / "runs").mkdir()
    for n, own in enumerate(ids):
        pq.write_table(pa.table({"episode": own, "obs": [1, 2], "action": [3, 4]}), folder / f"{n}.parquet")
    assert read(folder)[0].lengths.tolist() == lengths


def test_text_repeated_by_a_dictionary_stays_small(tmp_path, read):
    text = pa.DictionaryArray.from_arrays(np.zeros(3000, np.int32), ["x" * 2**20])
    table = pa.table({"obs": np.zeros(3000), "action": np.ones(3000), "note": text})
    table = table.append_column("info", pa.StructArray.from_arrays([text], ["note"]))
    pq.write_table(table, path := tmp_path / "small.parquet", compression="zstd", store_schema=False)
    assert arrow.parquet(path).nbytes < 2**23
    assert peak_bytes(lambda: read(path)) < 2**26


@pytest.mark.parametrize("encoding", ["delta", "mixed"])
def test_text_repeated_outside_a_dictionary_is_refused_in_bounded_memory(tmp_path, refused, monkeypatch, encoding):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    monkeypatch.setattr(arrow, "MEMORY_BYTES", 2**16)
    monkeypatch.setattr(arrow, "_MAX_EXPANSION", 100)
    monkeypatch.setattr(arrow, "_MAX_BATCH_EXPANSION", 10)
    notes = ["x" * 2**15] * 3000
    options = {"use_dictionary": False, "column_encoding": {"note": "DELTA_BYTE_ARRAY"}}
    if encoding == "mixed":  # the dictionary overflows, and the last rows are plain
        notes += [np.random.default_rng(n).bytes(400).hex() for n in range(300)]
        options = {"dictionary_pagesize_limit": 2**16, "write_batch_size": 50}
    table = pa.table({"obs": np.zeros(len(notes)), "note": notes})
    pq.write_table(table, path := tmp_path / "small.parquet", compression="zstd", **options)
    size = re.search(r"at least ([\d,]+) bytes", str(refused(path, "100 times its own size")))[1]
    assert int(size.replace(",", "")) < table.nbytes / 5


def test_numbers_that_expand_too_far_are_refused(tmp_path, refused, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    monkeypatch.setattr(arrow, "_MAX_EXPANSION", 100)
    pq.write_table(pa.table({"obs": np.zeros(10**6)}), path := tmp_path / "small.parquet")
    refused(path, "at least 4,000,000 bytes")


@pytest.mark.parametrize("opening", ['500,,"stuck', '500,1,"stuck, badly'])
def test_a_stray_quote_on_an_unusual_row(read, opening):
    odd = {500: opening, 700: '700,1,5"'}
    with pytest.raises(rs.ReplayStoreError, match=r"Line 502 of .* quote"):
        read("obs,action,note\n" + "".join(odd.get(n, f"{n},1,fine") + "\n" for n in range(1000)))


@pytest.mark.parametrize("columns", [{}, {"actions/arm": "action_0", "actions/hand": "action_1"}])
def test_a_half_blank_row_keeps_its_other_cells(read, columns):
    data, warned = read("obs_0,obs_1,action_0,action_1\n1,2,3,4\n,6,7,8\n9,10,,12\n", columns=columns)
    actions = np.column_stack([*data[0]["actions"].values()]) if columns else data[0]["actions"]
    np.testing.assert_equal(actions, [[3, 4], [7, 8], [np.nan, 12]])
    np.testing.assert_equal(data[0]["observations"], [[1, 2], [np.nan, 6], [9, 10]])
    assert warned.count("They are NaN") == 2


def test_a_blank_split_is_not_split_0(read):
    assert read("episode,obs,action,split\n0,1,1,\n1,1,1,1\n")[0].table()["split"].tolist() == ["train", "1"]


@pytest.mark.parametrize("cells", [[[1], [1, 2]], [["a"], ["b"]], [[{"x": 1}], []]], ids=str)
def test_lists_that_are_no_array_are_named_as_left_out(read, cells):
    table = pa.table({"obs": [1, 2], "action": [3, 4], "contacts": cells})
    assert "Left out: 'contacts'" in read(table)[1]
    with pytest.raises(rs.ReplayStoreError, match="'contacts' cannot label episodes"):
        read(table, columns={"episode": "contacts"})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_exported_nan_is_a_value_and_no_blank(tmp_path, read, suffix):
    with rs.create(None) as writer:
        writer.add_episode(observations=[1, 2, 3], actions=[np.nan, 1], rewards=[np.nan, 2])
        writer.add_episode(observations=[1, 2], actions=[np.nan, np.nan], rewards=[1.0, 2])
        rs.export(data := writer.dataset(), tmp_path / f"a.{suffix}")
    np.testing.assert_equal(list(read(tmp_path / f"a.{suffix}")[0]), list(data))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_folder_of_exports_from_two_stores(tmp_path, read, suffix):
    (folder := tmp_path / "exports").mkdir()
    for first in (1, 3):
        with rs.create(None) as writer:
            writer.add_episodes({"observations": range(n + 1), "actions": range(n)} for n in (first, first + 1))
            rs.export(writer.dataset(), folder / f"{first}.{suffix}")
    data, warned = read(folder)
    assert (data.lengths.tolist(), warned) == ([1, 2, 3, 4], "")


def test_nested_text_in_several_row_groups(tmp_path, read):
    table = pa.table({"episode": [0, 1], "obs": [1, 2], "action": [3, 4], "info": [{"who": "a"}, {"who": "b"}]})
    pq.write_table(table, path := tmp_path / "groups.parquet", row_group_size=1)
    assert [episode["metadata"]["info/who"] for episode in read(path)[0]] == ["a", "b"]


def test_files_with_and_without_dictionaries(tmp_path, read):
    (folder := tmp_path / "runs").mkdir()
    for n in range(2):
        table = pa.table({"obs": [n], "action": [1], "task": [f"task {n}"], "info": [{"who": "me"}]})
        pq.write_table(table, folder / f"{n}.parquet", use_dictionary=bool(n))
    assert [episode["metadata"]["task"] for episode in read(folder)[0]] == ["task 0", "task 1"]


def test_columns_of_one_name(read):
    with pytest.raises(rs.ReplayStoreError, match="several columns named 'obs'"):
        read(pa.table([[1], [2]], names=["obs", "obs"]))
    with pytest.raises(rs.ReplayStoreError, match="40,000 columns"):
        read(",".join(["x"] * 40_000) + "\n" + ",".join(["1"] * 40_000))


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_large_episode_is_exported_in_blocks(tmp_path, monkeypatch):
    for module in ("storage.columns.base", "formats.builtin.shared.writing", "formats.builtin.tables.writer"):
        monkeypatch.setattr(f"replaystore.{module}.BLOCK_BYTES", 100_000)
    with rs.create(None) as writer:
        writer.add_episode(observations=np.zeros((1001, 1000)), actions=np.arange(1000))  # 8 MB
        data = writer.dataset()
    rs.export(data, tmp_path / "warm-up.parquet")
    assert peak_bytes(lambda: rs.export(data, tmp_path / "a.parquet")) < 4e6
    assert pq.read_table(tmp_path / "a.parquet", columns=["actions"])["actions"].to_pylist() == [*range(1000), None]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_exports_do_not_depend_on_the_block_size(tmp_path, read, monkeypatch, suffix):
    monkeypatch.setattr(table_writer, "BLOCK_BYTES", 250)  # three rows
    with rs.create(None) as writer:
        for steps, has_last in np.ndindex(7, 2):
            observations = np.arange(steps + 1 + has_last)
            writer.add_episode(observations=observations, actions=np.arange(steps + 1), terminated=steps % 2 == 0)
        rs.export(data := writer.dataset(), tmp_path / f"a.{suffix}")
    np.testing.assert_equal(list(read(tmp_path / f"a.{suffix}")[0]), list(data))


def test_rllib_episodes_run_across_files(sample_files, read):
    data, _ = read(sample_files / "rllib/parquet-cartpole")
    assert (len(data), data.num_steps, data.table()["return"].mean()) == (21, 4137, 197)
    assert all(len(episode["observations"]) == len(episode["actions"]) + 1 for episode in data)


@pytest.mark.parametrize("seed", range(12))
def test_every_row_is_stored_or_named_as_left_out(tmp_path, read, seed):
    random = np.random.default_rng(seed)
    ids = random.permutation(["1.1", "1.10", "01", "1", "#1", "mean", "sum", "a b"])[:4].tolist()
    episodes = {name: random.normal(size=random.integers(2, 6)).tolist() for name in ids}
    texts = ["", "pick; place", 'say "hi"', "two\nlines, 3", "a|b\tc", "#", "Total"]
    rows = [[name, value, 1, str(random.choice(texts))] for name, values in episodes.items() for value in values]
    header = ["episode", "obs", "action", "note"]
    lines = list(rows)
    for extra in random.integers(0, 3, 3):
        lines.insert(random.integers(1, len(lines)), [["# a remark"], header, ["", "Total", "", ""]][extra])
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=str(random.choice(list(",;\t|")))).writerows([["Robot log"], [], header, *lines])
    frame = pd.DataFrame(rows, columns=header)
    for source, left_out in ((tmp_path / "a.csv", 4), (frame, 0), (pa.Table.from_pandas(frame), 0)):
        data, _ = read(source)
        assert {episode["metadata"]["episode"]: episode["observations"].tolist() for episode in data} == episodes
        assert data.attrs["source"]["rows"] == {"read": len(rows) + left_out, "stored": len(rows), "left_out": left_out}
        assert bool(left_out) == ("header" in said(data, "left_out"))
