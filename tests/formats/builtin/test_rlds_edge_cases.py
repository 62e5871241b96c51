"""What the last rows of RLDS episodes mean, and pictures that Pillow would cut."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import replaystore as rs
from replaystore.formats.containers.pictures import picture
from tests.formats import makers
from tests.formats.makers import column, ends, tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning:replaystore", "error::UserWarning:tests")


def dataset(folder, episodes, observation=None):
    features = {"observation": observation or tensor("float32"), "action": tensor("int64")}
    features |= dict.fromkeys(("reward", "discount"), tensor("float32"))
    features |= dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool"))
    usual = {"action": [1, 1, 0], "reward": [1.0, 2, 0], "discount": [1.0, 1, 1]}
    usual |= {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 0]}
    shards = [[{f"steps/{key}": value for key, value in (usual | episode).items()}] for episode in episodes]
    return makers.rlds(folder / "toy", features, {"train": shards})


def test_atari_ends_with_a_closing_row_whatever_its_action(tmp_path, convert):
    atari = {"observation": [0.0, 1, 2], "discount": [1.0, 0, 0], "is_terminal": [0, 0, 1]}
    data = convert(dataset(tmp_path, [atari | {"action": [1, 1, last]} for last in (0, 2)]))
    assert (column(data, "actions"), ends(data)) == ([[1, 1]] * 2, [True] * 2)
    assert column(data, "observations") == [[0, 1, 2]] * 2


def test_a_last_action_that_happens_to_be_zero_is_a_step(tmp_path, convert):
    folder = dataset(tmp_path, [{"observation": [0.0, 1, 2], "action": [1, 1, last]} for last in (0, 2)])
    with pytest.warns(UserWarning, match="all zero in 1 of the first 2"):
        assert column(convert(folder), "actions") == [[1, 1, 0], [1, 1, 2]]
    assert convert(folder, alignment="steps").lengths.tolist() == [3, 3]
    assert convert(folder, alignment="closing-row").lengths.tolist() == [2, 2]


def test_closing_observations_that_are_all_the_same(tmp_path, convert, refused):
    folder = dataset(tmp_path, [{"observation": [k, k + 1.0, 99], "is_terminal": [0, 0, k == 0]} for k in range(3)])
    with pytest.warns(UserWarning, match="one and the same.*--column next_observations="):
        convert(folder)
    data = convert(folder, columns={"next_observations": None})
    assert column(data, "observations") == [[0, 1], [1, 2], [2, 3]]
    assert (column(data, "rewards"), ends(data)) == ([[1, 2]] * 3, [True, False, False])
    assert data.attrs["source"]["rows"] == {"read": 9, "stored": 6, "left_out": 3}
    refused(folder, "drop --alignment", columns={"next_observations": None}, alignment="closing-row")


def deep_png(pixels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def image(channels, dtype):
    return {"image": {"shape": {"dimensions": ["9", "7", str(channels)]}, "dtype": dtype}}


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png(tmp_path, convert, channels):
    pixels = np.random.default_rng(0).integers(0, 1 << 16, (3, 9, 7, channels), np.uint16)
    data = convert(dataset(tmp_path, [{"observation": list(map(deep_png, pixels))}], image(channels, "uint16")))
    np.testing.assert_array_equal(data[0]["observations"], pixels, strict=True)


def test_pictures_of_another_depth_than_declared_or_than_the_first(tmp_path, refused):
    shallow = makers.encoded(np.zeros((9, 7, 3), np.uint8))
    deep = deep_png(np.full((9, 7, 3), 300))
    for name, frames, match in (("a", [deep] * 3, "declared as uint8"), ("b", [shallow, deep, deep], "both uint8")):
        (tmp_path / name).mkdir()
        refused(dataset(tmp_path / name, [{"observation": frames}], image(3, "uint8")), match)


def test_pictures_keep_transparency_and_frames_are_not_dropped():
    buffer = io.BytesIO()
    Image.new("P", (4, 4)).save(buffer, "PNG", transparency=0)
    assert picture(buffer.getvalue())[0, 0].tolist() == [0, 0, 0, 0]
    buffer = io.BytesIO()
    Image.new("L", (4, 4)).save(buffer, "TIFF", save_all=True, append_images=[Image.new("L", (4, 4), 9)])
    with pytest.raises(rs.ReplayStoreError, match="several frames"):
        picture(buffer.getvalue())
