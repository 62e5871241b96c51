"""MATLAB files and Excel workbooks."""

import datetime

import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io

from tests.formats import makers
from tests.formats.makers import column

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6.0)
CLASSES = {"float64": "double", "bool": "logical"}


def save_73(path, variables):
    """As MATLAB does: reversed axes, a class on every variable, references for cells, and a header before the HDF5."""

    def write(group, name, value):
        if isinstance(value, dict):
            node, kind = group.create_group(name), "struct"
            for key, member in value.items():
                write(node, key, member)
        elif isinstance(value, str):
            node, kind = group.create_dataset(name, data=np.array([[ord(c)] for c in value], np.uint16)), "char"
        elif (value := np.atleast_2d(value)).dtype == object:
            cells = [write(file.require_group("#refs#"), f"{name}{n}", cell).ref for n, cell in enumerate(value.flat)]
            node, kind = group.create_dataset(name, data=[cells], dtype=h5py.ref_dtype), "cell"
        else:
            node = group.create_dataset(name, data=value.T.astype(np.uint8 if value.dtype == bool else value.dtype))
            kind = CLASSES.get(value.dtype.name, "double")
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write(file, name, value)
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.fixture(params=[scipy.io.savemat, save_73])
def mat(request, tmp_path):
    def save(**variables):
        request.param(tmp_path / "a.mat", variables)
        return tmp_path / "a.mat"

    return save


def test_inputs_outputs_and_a_sampling_time(mat, convert):
    outputs = np.stack([N, -N], 1)
    data = convert(mat(u=N[:, None], y=outputs, x=outputs.T, on=N > 2, Ts=0.04, rig={"name": "tanks"}))
    assert (column(data, "observations"), column(data, "actions")) == ([outputs.tolist()], [N.tolist()])
    assert (column(data, "x"), data.fields["on"].dtype) == ([outputs.tolist()], bool)
    assert (data.attrs["fps"], data[0]["metadata"]) == (25, {"Ts": 0.04, "rig/name": "tanks"})


def test_cells_and_a_third_axis_are_episodes(mat, convert):
    cells = np.fromiter([N[:3], N[:5], N], object)
    assert column(convert(mat(u=cells, y=cells)), "actions") == [cell.tolist() for cell in cells]
    states = np.arange(30.0).reshape(2, 5, 3)
    data = convert(mat(states=states, actions=states[:, 1:, 0], rewards=states[:, 1:, 1]))
    assert column(data, "observations") == states.tolist()


def test_complex_numbers_are_left_out(mat, convert, refused):
    with pytest.warns(UserWarning, match="'gain', which is no array of real numbers"):
        data = convert(path := mat(data={"u": N, "y": -N}, gain=N * 1j))
    assert column(data, "observations") == [(-N).tolist()]
    path.write_bytes(path.read_bytes()[:-40])
    refused(path, "a.mat is cut short")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_sheet_with_a_title_and_units(tmp_path, convert, refused):
    rows = [[None, datetime.datetime(2024, 1, 1, 0, n), 1.234 + n, None, n, n == 1] for n in range(4)]
    head = [[], [None, "Boiler test"], [], [None, "when", "obs", None, "act", "timeout"], [None, "", "K", None, "%"]]
    path = workbook(tmp_path / "a.xlsx", Log=head + rows, Notes=[["Ask the lab"]])
    with pytest.warns(UserWarning, match="'Notes', which holds no numbers"):
        data = convert(path)
    assert column(data, "observations") == [[1.234 + n for n in pair] for pair in ((0, 1), (2, 3))]
    assert (column(data, "actions"), data.fields["actions"].dtype) == ([[0, 1], [2, 3]], np.int64)
    rows[2][4] = "off"
    refused(workbook(path, Log=head + rows), "line 8 of a.xlsx has 'off'")
    refused(path, "no sheet 'Data'", sheet="Data")


def test_several_sheets(tmp_path, convert):
    rows = [["obs", "act"], [1, 2], [3, 4]]
    data = convert(workbook(tmp_path / "a.xlsx", one=rows, two=rows[:2]))
    assert [episode["metadata"]["file"] for episode in data] == ["a.xlsx#one", "a.xlsx#two"]
    path = workbook(tmp_path / "b.xlsx", **{"it's": rows, "-b": [["state", "action"], [5, 6]]})
    assert [column(data, "actions") for data in makers.suggested(path, tmp_path / "s.zarr")] == [[[2, 4]], [[6]]]


def test_a_stray_cell_in_the_far_corner(tmp_path, refused):
    book = openpyxl.Workbook()
    book.active["A1"] = 1
    book.active["XFD1000000"] = 1
    book.save(tmp_path / "a.xlsx")
    refused(tmp_path / "a.xlsx", "1,000,000 rows and 16,384 columns")
