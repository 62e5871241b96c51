"""Reading diffusion_policy replay buffers."""

import json
import shutil

import numpy as np
import pytest

from tests.formats import makers
from tests.formats.makers import column, said

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:.*What follows the last episode")
def test_diffusion_policy_trusts_episode_ends(tmp_path, convert, zarr_format):
    arrays = {"state": N[:, None] * 1.0, "action": N + 1, "img": np.ones((6, 16, 16, 3), np.float32)}
    path = makers.replay_buffer(tmp_path / "buffer.zarr", arrays, [2, 5], zarr_format)
    data = convert(path)
    assert column(data, "actions") == [[1, 2], [3, 4, 5]]
    assert set(data.fields) == {"observations/state", "observations/img", "actions"}
    assert "(1 row)" in said(data, "left_out")
    wrapped = shutil.make_archive(tmp_path / "download", "zip", tmp_path, "buffer.zarr")
    assert convert(wrapped).fingerprint == data.fingerprint
    assert "observations/img" not in convert(path, videos=False).fields


def test_diffusion_policy_with_a_missing_chunk(tmp_path, convert, refused):
    path = makers.replay_buffer(tmp_path / "buffer.zarr", {"state": N + 1, "action": N}, [2, 3, 4, 6])
    (path / "data/state/1").unlink()
    refused(path, "lacks chunks of 'data/state', needed for 2 episodes")
    assert column(convert(path, partial=True), "observations/state") == [[1, 2], [5, 6]]
    assert column(convert(path, fill_chunks=True), "observations/state") == [[1, 2], [0], [0], [5, 6]]
    (path / "meta/episode_ends/0").unlink()
    refused(path, "a chunk of 'meta/episode_ends' is missing", partial=True)


def test_diffusion_policy_with_jpeg_2000(tmp_path, convert, refused):
    path = makers.replay_buffer(tmp_path / "buffer.zarr", {"state": N, "action": N}, [6])
    frames = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
    (folder := path / "data/camera").mkdir()
    about = {"zarr_format": 2, "shape": frames.shape, "chunks": (1, 16, 16, 3), "dtype": "|u1", "filters": None}
    (folder / ".zarray").write_text(json.dumps(about | {"compressor": {"id": "imagecodecs_jpeg2k"}}))
    for row, frame in enumerate(frames):
        (folder / f"{row}.0.0.0").write_bytes(makers.encoded(frame, "JPEG2000"))
    assert column(convert(path), "observations/camera") == [frames.tolist()]
    (folder / ".zarray").write_text(json.dumps(about | {"compressor": {"id": "imagecodecs_jpegxl"}}))
    refused(path, "imagecodecs_jpegxl.*--no-videos")
    assert set(convert(path, videos=False).fields) == {"observations/state", "actions"}
