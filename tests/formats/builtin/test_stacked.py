"""Arrays whose first two axes are episodes and steps."""

import numpy as np
import pytest

from replaystore.formats.containers import lazy
from tests.formats import makers
from tests.formats.makers import column, ends

pytestmark = pytest.mark.usefixtures("no_other_warnings")
OBS = 100.0 * np.arange(3)[:, None, None] + np.arange(5)[:, None] + [0.25, 0.5]  # 3 episodes of 4 steps
ARRAYS = {"obs": OBS, "act": -OBS[:, :4], "rew": OBS[:, :4, 0]}
NOISE = np.random.default_rng(0).normal(size=(3, 4, 20))


def test_every_container_gives_the_same_episodes(tmp_path, convert):
    arrays = ARRAYS | {"done": np.tile(np.arange(4) == 3, (3, 1)) & [[True], [False], [False]]}
    arrays |= {"success": np.arange(3), "goal": OBS[:, 0]}
    (tmp_path / "npy").mkdir()
    for key, array in arrays.items():
        np.save(tmp_path / "npy" / key, np.asfortranarray(array))
    files = makers.npz(tmp_path / "a.npz", **arrays), makers.hdf5(tmp_path / "a.h5", arrays), tmp_path / "npy"
    for source in (arrays, *files):
        data = convert(source, terminals="terminated")
        assert [column(data, path) for path in ("observations", "actions", "rewards")] == [
            array.tolist() for array in ARRAYS.values()
        ]
        assert ends(data) == [True, False, False]
        assert data[2]["metadata"] == {"episode": 2, "success": 2, "goal": [200.25, 200.5]}


def test_the_data_shows_the_order_of_the_axes(convert):
    assert column(convert(ARRAYS | {"obs": OBS[:, :4]}), "observations") == OBS[:, :4].tolist()
    with pytest.warns(UserWarning, match="first axis counts episodes.*--axes steps,episodes"):
        assert convert({"states": NOISE, "actions": NOISE, "rewards": NOISE[..., 0]}).lengths.tolist() == [4] * 3


def test_episodes_share_a_time_axis(convert):
    assert column(convert(ARRAYS | {"clock": np.arange(5) / 2}), "clock") == [[0, 0.5, 1, 1.5, 2]] * 3


def test_the_keys_of_a_named_format_may_have_an_axis_of_episodes(tmp_path, convert, refused):
    path = makers.npz(tmp_path / "a.npz", observations=OBS, actions=OBS[:, 1:], terminals=np.zeros((3, 4)))
    assert convert(path).lengths.tolist() == [4] * 3
    path = makers.npz(tmp_path / "b.npz", obs=OBS, action=OBS[:, 1:], reward=OBS[:, 1:, 0], discount=np.ones((3, 4)))
    refused(path, "use --format npz")
    assert convert(path, format="npz").lengths.tolist() == [4] * 3


def test_steps_of_a_vector_environment(tmp_path, convert, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 100)
    arrays = ARRAYS | {"obs": OBS[:, :4], "next_obs": OBS[:, 1:], "timeouts": OBS[:, :4, 0] == 101.25}
    path = makers.hdf5(tmp_path / "a.h5", {key: array.swapaxes(0, 1) for key, array in arrays.items()})
    with pytest.warns(UserWarning, match="first axis counts steps, and the second episodes"):
        data = convert(path)
    assert column(data, "observations") == [some.tolist() for some in (OBS[0], OBS[1, :3], OBS[1, 2:], OBS[2])]


def test_two_readings_give_a_command_for_each(tmp_path):
    stores = makers.suggested(makers.npz(tmp_path / "a.npz", obs=NOISE, act=NOISE), tmp_path / "s.zarr")
    assert [data.lengths.tolist() for data in stores] == [[3], [4, 4, 4], [3, 3, 3, 3]]


@pytest.mark.parametrize("mark", ["lengths", "timeouts", "mask", "nan"])
def test_padding_is_left_out(convert, mark):
    lengths = np.array([4, 2, 3])
    filled = np.arange(4) < lengths[:, None]
    fill = np.nan if mark == "nan" else 0
    arrays = {key: np.where(filled[..., None], OBS[:, :4], fill) for key in ("obs", "act")}
    arrays["rew"] = filled * 1.0
    marks = {"lengths": lengths, "timeouts": np.arange(4) == lengths[:, None] - 1, "mask": filled}
    options = {"terminals": "truncated", "axes": "episodes,steps"}
    data = convert(arrays | {key: value for key, value in marks.items() if key == mark}, **options)
    assert data.lengths.tolist() == lengths.tolist()
    assert data.attrs["source"]["rows"] == {"read": 12, "stored": 9, "left_out": 3}


def test_zeros_that_nothing_marks_as_padding_are_kept(convert):
    arrays = {key: array.copy() for key, array in ARRAYS.items()}
    for array in arrays.values():
        array[1, 2:] = 0
    with pytest.warns(UserWarning, match="like padding"):
        assert convert(arrays).lengths.tolist() == [4, 4, 4]


def test_axes_that_do_not_fit_are_refused(tmp_path, refused):
    refused({"obs": OBS, "act": np.arange(3)}, "needs two axes", axes="episodes,steps")
    refused(ARRAYS | {"lengths": np.array([4, 9, 4])}, "room for 4 steps")
    (tmp_path / "a.csv").write_text("obs,act\n1,2\n")
    refused(tmp_path / "a.csv", "--axes does not apply to the format csv", axes="steps")
