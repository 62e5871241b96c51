"""Reading LeRobot datasets."""

import numpy as np
import pytest

from tests.formats import makers
from tests.formats.makers import column, ends, said

pytestmark = pytest.mark.usefixtures("no_other_warnings")


@pytest.mark.parametrize(
    ("version", "task_column"), [("v2.0", ""), ("v2.1", ""), ("v3.0", "task"), ("v3.0", "__index_level_0__")]
)
@pytest.mark.filterwarnings("ignore:.*where it ends nothing")
def test_lerobot(tmp_path, convert, version, task_column):
    splits = {"train": "0:2", "validation": "2:3"}
    data = convert(makers.lerobot(tmp_path / "robot", version, task_column=task_column, splits=splits))
    rows = [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9, 10, 11]]
    assert column(data, "rewards") == rows
    for episode, n in zip(data, map(np.array, rows), strict=True):
        np.testing.assert_array_equal(episode["observations"]["state"], np.c_[n, -n])
        np.testing.assert_array_equal(episode["actions"], n[:, None] + 0.5)
        np.testing.assert_array_equal(episode["observations"]["wrist"][:, 0, 0, 0], n)
        np.testing.assert_allclose(episode["observations"]["images"]["top"].mean((1, 2, 3)), 20 * n, atol=4)
    assert [episode["metadata"]["task"] for episode in data] == ["push", "pull", "push"]
    assert (ends(data), data.table()["split"].tolist()) == ([False, True, False], ["train", "train", "val"])
    assert "'next.done' before an episode's last row, where it ends nothing (1 flag)" in said(data, "left_out")
    assert (data.attrs["fps"], data.attrs["column_names"]) == (10, {"observations/state": ["x", "y"]})


@pytest.mark.filterwarnings("ignore:.*where it ends nothing")
def test_lerobot_that_is_incomplete(tmp_path, convert, refused):
    folder = makers.lerobot(tmp_path / "robot", "v2.1")
    video = folder / "videos/chunk-000/observation.images.top/episode_000001.mp4"
    makers.video(video, [0, 20])
    refused(folder, "episode_000001.mp4.*no frame at 0.200 s")
    video.write_bytes(video.read_bytes()[:300])
    refused(folder, "episode_000001.mp4 is cut short")
    video.unlink()
    refused(folder, "lacks.*episode_000001.mp4.*1 episode.*--partial")
    assert convert(folder, partial=True).lengths.tolist() == [3, 4]
    assert set(convert(folder, videos=False)[0]["observations"]) == {"state"}
    table = folder / "data/chunk-001/episode_000002.parquet"
    table.write_bytes(table.read_bytes()[:-8])  # as a writer that was never finalised leaves it
    refused(folder, "episode_000002.parquet is cut short", videos=False)
