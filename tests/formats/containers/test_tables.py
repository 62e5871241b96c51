"""CSV and Parquet logs and pandas frames, as people really save them."""

import io
import re

import numpy as np
import pandas as pd
import pytest

from replaystore.formats.containers import arrow, delimited
from tests.formats.makers import column, ends, said

pytestmark = pytest.mark.usefixtures("no_other_warnings")

HEADER = "episode,obs_0,obs_1,action,reward,done,operator\n"
BODY = """\
1,1234.5,-0.25,2,1.5,false,Zoë
1,7,0.125,0,-1,true,Zoë
2,-3.5,1e-3,1,0,false,Ann Lee
2,2000,4,1,2.25,false,Ann Lee
"""
CLEAN = HEADER + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": "# " + CLEAN.replace("Ann Lee", '"Ann Lee"').replace(",", "   "),
    "decimal commas": GERMAN,
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("2000", '"2,000"'),
    "thousands with points": GERMAN.replace("1234,5", "1.234,5").replace("2000", "2.000"),
    "thousands with spaces": GERMAN.replace("1234,5", "1\N{NO-BREAK SPACE}234,5"),
    "crlf and bom": "\N{BYTE ORDER MARK}" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "title": "Robot log\nExported,2024,,,,,\n\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "units": HEADER + ",m,m/s,-,points,,\n" + BODY,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "padded": CLEAN.replace(",", " , "),
    "quoted": re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "header case": "Episode,Obs 0,Obs 1,ACTION,Reward,Done,operator\n" + BODY.replace("true", "TRUE"),
    "header again": CLEAN.replace("2,-3.5", HEADER + "2,-3.5"),
    "comment and totals": CLEAN + "# the end\nTotal,3238,3.876,4,2.75,,\n",
    "minus signs": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="log.csv", encoding="utf-8"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return save


def check_clean(data):
    assert column(data, "observations") == [[[1234.5, -0.25], [7, 0.125]], [[-3.5, 0.001], [2000, 4]]]
    assert (column(data, "actions"), column(data, "rewards")) == ([[2, 0], [1, 1]], [[1.5, -1], [0, 2.25]])
    assert (ends(data), data.fields["actions"].dtype) == ([True, False], np.int64)
    assert [episode["metadata"]["operator"] for episode in data] == ["Zoë", "Ann Lee"]


@pytest.mark.parametrize("name", SAME)
def test_ways_of_saving(saved, convert, name):
    check_clean(convert(saved(SAME[name])))


def test_frames_and_parquet(tmp_path, convert):
    frame = pd.read_csv(io.StringIO(CLEAN)).astype({"operator": "category"})
    frame["when"] = pd.date_range("2024-01-01", periods=4)
    check_clean(convert(frame))
    check_clean(convert(frame.set_index("episode")))
    frame.to_parquet(tmp_path / "log.parquet")
    check_clean(data := convert(tmp_path / "log.parquet"))
    assert data.attrs["column_names"] == {"observations": ["obs_0", "obs_1"]}


def test_arrays_in_cells(saved, convert):
    frame = pd.DataFrame({"obs": list(np.arange(12.0).reshape(3, 2, 2)), "action": [[1, 2], [3, 4], None]})
    data = convert(frame)
    assert (column(data, "observations")[0][2], column(data, "actions")) == ([[8, 9], [10, 11]], [[[1, 2], [3, 4]]])
    data = convert(saved('obs,action\n"[1, 2.5]","(0, 1)"\n[ 3.  -4. ],"(2, 3)"\n'))
    assert (column(data, "observations"), column(data, "actions")) == ([[[1, 2.5], [3, -4]]], [[[0, 1], [2, 3]]])


CLOSING = "episode,t,obs,action,reward,done\n0,0,1,5,1,0\n0,1,2,6,2,1\n0,2,3,,,\n1,0,4,7,3,0\n1,1,5,,,0\n"


@pytest.mark.parametrize("columns", [{}, {"episode": None}])
def test_closing_rows(saved, convert, columns):
    for source in (saved(CLOSING), pd.read_csv(io.StringIO(CLOSING))):
        data = convert(source, columns={"clock": "t"} | columns)
        assert (column(data, "observations"), column(data, "actions")) == ([[1, 2, 3], [4, 5]], [[5, 6], [7]])
        assert (column(data, "clock"), ends(data)) == ([[0, 1, 2], [0, 1]], [True, False])
        assert data.fields["actions"].dtype == np.int64


@pytest.mark.filterwarnings("ignore:.*shorter than the longest")
def test_opening_rows(saved, convert, refused):
    text = "episode,obs,action,reward\n0,1,,\n0,2,5,1\n1,3,,\n1,4,6,2\n1,5,7,3\n"
    data = convert(saved(text))
    assert (column(data, "observations"), column(data, "actions")) == ([[1, 2], [3, 4, 5]], [[5], [6, 7]])
    refused(saved(text.replace("1,3,,", "1,3,9,9")), "not in that of every episode.*--alignment steps")


def test_next_columns(saved, convert):
    data = convert(saved("state_0,state_1,action,next_state_0,next_state_1\n1,2,0,3,4\n3,4,1,5,6\n"))
    assert column(data, "observations") == [[[1, 2], [3, 4], [5, 6]]]


def test_blank_cells_are_never_zeros(saved, convert):
    with pytest.warns(UserWarning, match="actions has cells without a number, the first in row 1"):
        data = convert(saved("obs,action\n1,5\n2,\n3,7\n"))
    np.testing.assert_equal(column(data, "actions"), [[5, np.nan, 7]])


def test_no_header(saved, convert):
    data = convert(saved("1.5 2 3\n4 5 6\n", "log.txt"), columns={"observations": "0:2", "actions": -1})
    assert (column(data, "observations"), column(data, "actions")) == ([[[1.5, 2], [4, 5]]], [[3, 6]])
    assert "no header" in said(data, "assumed")


@pytest.mark.filterwarnings("ignore:.*keeps a key as a field")
def test_names_with_brackets_and_commas(saved, convert):
    path = saved('t [s],x [m],y [m],"u, left"\n0,1,2,3\n1,4,5,6\n')
    data = convert(path, columns={"observations": "* [m]", "actions": "u, left"})
    assert (column(data, "observations"), column(data, "actions")) == ([[[1, 2], [4, 5]]], [[3, 6]])


def test_a_comma_that_could_be_either(saved, convert, refused):
    path = saved("obs;action\n1,234;0\n5,678;1\n")
    refused(path, "line 2 of log.csv has '1,234'.*--decimal")
    assert column(convert(path, decimal=","), "observations") == [[1.234, 5.678]]
    assert column(convert(path, decimal="."), "observations") == [[1234, 5678]]


def test_other_encodings_are_named_not_guessed(saved, convert, refused):
    for encoding in ("cp1252", "utf-16"):
        refused(path := saved(CLEAN, encoding=encoding), "not text in UTF-8.*--encoding")
        check_clean(convert(path, encoding=encoding))


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (CLEAN.replace("0.125", "#DIV/0!"), "'obs_1' is not: line 3 of log.csv has '#DIV/0!'"),
        (CLEAN.replace("1234.5", "about 3"), "line 2 of log.csv has 'about 3'"),
        ("obs,action\n(1.5),0\n(2.5),1\n", r"has '\(1.5\)'"),
        ("obs,action\n0x10,0\n0x11,1\n", "has '0x10'"),
        ('obs,action\n"[1, 2]",0\n[3],1\n', "differ in length, from 1 to 2"),
        (CLEAN.replace("7,", "7,7,"), "Line 3 of .* has 8 cells, but there are 7 columns"),
        (CLEAN[:-15], "The last line of .*, 5, has 5 cells.*--partial"),
        (CLEAN.replace("2,2000", ",2000"), "'episode' is blank in row 3"),
        (HEADER, "no rows of data"),
        ("\n\n", "is empty"),
    ],
)
def test_refusals(saved, refused, text, match):
    refused(saved(text), match)


def test_an_unmapped_table_shows_what_to_type(saved, refused):
    message = str(refused(saved("time,s_x0,s_x1,x1,x2,u1,u2\n0,1,2,3,4,5,6\n"), "which of these 7 columns"))
    assert "  3  'x1'" in message
    assert "--column 'observations=x*' --column 'actions=u*'" in message


def test_a_folder_of_runs(saved, convert, refused):
    saved("obs,action\n1,0\n2,1\n", "runs/run2.csv")
    folder = saved("action;obs\n0;0,5\n", "runs/run10.csv").parent
    data = convert(folder)
    assert column(data, "observations") == [[1, 2], [0.5]]
    assert [episode["metadata"]["file"] for episode in data] == ["run2.csv", "run10.csv"]
    saved("obs,speed\n1,0\n", "runs/run11.csv")
    refused(folder, "run11.csv and run2.csv differ in their columns")


def test_a_table_larger_than_its_share_of_memory(tmp_path, convert, monkeypatch):
    n = np.arange(1000)
    frame = pd.DataFrame({"episode": n // 70, "obs": [*range(999), 0.5], "action": n % 3}, dtype=object)
    frame.to_csv(tmp_path / "log.csv", index=False)
    monkeypatch.setattr(arrow, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(delimited, "_BATCH_CELLS", 256)
    data = convert(tmp_path / "log.csv")
    assert np.concatenate(column(data, "observations")).tolist() == frame["obs"].tolist()
    assert data.lengths.tolist() == [70] * 14 + [20]


@pytest.mark.parametrize("clock", ["t", "Step", "Time (s)"])
@pytest.mark.parametrize(
    ("episodes", "times", "falls"),
    [([1, 1, 1, 2, 2], [2, 1, 0, 1, 0], "3 rows"), ([1] * 5, [0, 1, 2, 0, 1], "1 row")],
    ids=["newest first", "unmarked start"],
)
def test_rows_out_of_order_get_a_warning(convert, clock, episodes, times, falls):
    log = pd.DataFrame({"episode": episodes, clock: times, "obs": 0.5, "action": 1})
    with pytest.warns(UserWarning, match=rf"{re.escape(repr(clock))} goes backwards.*\({falls}\)"):
        convert(log)


def test_interleaved_rows_in_order_get_no_warning(convert):
    log = pd.DataFrame(
        {"episode": [1, 1, 2, 1, 2], "step": [0, 1, 0, 2, 1], "T": [5, 4, 3, 2, 1], "obs": 0.5, "action": 1}
    )
    data = convert(log.assign(truncated=[0, 0, 0, 1, 1]), columns={"step": None, "T": None})
    assert data.attrs["source"]["warnings"] == []


def test_the_summary_names_every_key_of_the_observations(convert):
    arrays = {"state": np.zeros(2), "grip": np.zeros(2), "actions": np.zeros(2)}
    data = convert(arrays, columns={"observations/state": "state", "observations/grip": "grip"})
    assert "Took observations from 'state', 'grip'." in data.attrs["source"]["found"]
