import sys

import numpy as np
import pytest
from click.testing import CliRunner
from rerun.chunk import RrdReader

from replaystore.cli import main
from tests.report.recordings import filmed, stored


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episodes = [filmed(seed, 5) for seed in range(3)]
    for seed, episode in enumerate(episodes):
        episode["observations"]["depth"] = np.full((6, 32, 32), 700, np.uint16)
        episode |= {"wide mask": np.ones((5, 100), bool), "metadata": {"task": f"**pour {seed}**"}}
    return stored(episodes, "store", attrs={"fps": 10, "column_names": {"actions": ["lift", "turn"]}})


def logged(path, entity, component, timeline=None):
    """The values of one component, by time."""
    rows = []
    for chunk in RrdReader(path).stream():
        batch = chunk.to_record_batch()
        if chunk.entity_path == entity and component in batch.schema.names:
            times = batch[timeline].to_pylist() if timeline else [0] * len(batch)
            rows += zip(times, batch[component].to_pylist(), strict=True)
    return dict(sorted(rows))


@pytest.mark.filterwarnings("error::rerun.error_utils.RerunWarning")
def test_a_saved_recording_holds_the_episode(data):
    result = CliRunner().invoke(main, ["view", "store", "--episode", "2", "--save", "two.rrd"])
    assert result.exit_code == 0, result.output
    episode = data[2]
    assert logged("two.rrd", "/actions", "Scalars:scalars", "step") == dict(enumerate(episode["actions"].tolist()))
    rewards = logged("two.rrd", "/rewards", "Scalars:scalars", "time")
    assert [(t.total_seconds(), r) for t, [r] in rewards.items()] == [(t / 10, episode["rewards"][t]) for t in range(5)]
    frames = logged("two.rrd", "/observations/camera", "Image:buffer", "step")
    assert {t: bytes(frame) for t, [frame] in frames.items()} == {
        t: frame.tobytes() for t, frame in enumerate(episode["observations"]["camera"])
    }
    assert len(logged("two.rrd", "/observations/depth", "DepthImage:buffer", "step")) == 6
    assert len(logged("two.rrd", "/wide\\ mask", "Tensor:data", "step")) == 5
    assert logged("two.rrd", "/actions", "SeriesLines:names") == {0: ["lift", "turn"]}
    assert "**pour 2**" in logged("two.rrd", "/metadata", "TextDocument:text")[0][0]
    assert logged("two.rrd", "/metadata", "TextDocument:media_type") == {0: ["text/plain"]}
    assert RrdReader("two.rrd").blueprints()


def test_refusals_leave_no_file(data, tmp_path, monkeypatch):
    unknown = CliRunner().invoke(main, ["view", "store", "--episode", "9", "--save", "nine.rrd"])
    assert unknown.exit_code == 1 and "no episode with id 9" in unknown.output
    monkeypatch.setitem(sys.modules, "rerun", None)
    missing = CliRunner().invoke(main, ["view", "store", "--save", "first.rrd"])
    assert missing.exit_code == 1 and '".[view]"' in missing.output
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.filterwarnings("error::rerun.error_utils.RerunWarning")
def test_video_is_logged_as_frames_and_text_as_text(tmp_path):
    episode = filmed(0, 4) | {"subtask": ["# reach", "# reach", "", "抓"], "metadata": {"task": "**倒**"}}
    data = stored([episode], tmp_path / "store", compression="video")
    path = str(tmp_path / "a.rrd")
    result = CliRunner().invoke(main, ["view", str(tmp_path / "store"), "--save", path])
    assert result.exit_code == 0, result.output
    frames = logged(path, "/observations/camera", "Image:buffer", "step")
    assert [bytes(frame) for [frame] in frames.values()] == [f.tobytes() for f in data[0]["observations"]["camera"]]
    assert logged(path, "/subtask", "TextDocument:text", "step") == {0: ["# reach"], 2: [""], 3: ["抓"]}
    assert logged(path, "/subtask", "TextDocument:media_type") == {0: ["text/plain"]}
    assert logged(path, "/metadata/task", "TextDocument:text") == {0: ["**倒**"]}
