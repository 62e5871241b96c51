"""Arguments that are valid but probably not what was meant, and advice that works when it is followed."""

import ast
import re

import numpy as np
import pytest

import replaystore as rs
from tests.helpers import counting, dataset_of

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def data():
    return dataset_of([counting(5, start=10)])


def test_positions_out_of_time_order(data):
    with pytest.warns(UserWarning, match=r"rows \[3, 0\].*not in time order.*\[0, 1\] with pad=\(1, 0\)") as caught:
        sampler = rs.Windows(data, steps=3, fields={"observations": [-1, 0]})
    assert caught[0].filename == __file__
    assert sampler.take([0])["observations"].tolist() == [[13, 10]]
    advised = rs.Windows(data, steps=3, pad=(1, 0), fields={"observations": [0, 1], "actions": [0, -1]})
    assert advised.take([0, 1])["observations"].tolist() == [[10, 10], [10, 11]]


def test_few_episodes_are_long_enough():
    data = dataset_of([counting(74)] * 3 + [counting(10)] * 297)
    with pytest.warns(UserWarning, match=r"Most steps are in no window: 297 of 300.* 93% .*pad=\(0, 63\)"):
        assert "33 items in 3 episodes (297 more are too short)" in repr(rs.Windows(data, steps=64))
    assert "3,192 items in 300 episodes," in repr(rs.Windows(data, steps=64, pad=(0, 63)))
    assert "11 items in 1 episode (1 more is too short)" in repr(rs.Windows(data[[0, 4]], steps=64))
    assert "33 items in 3 episodes (2 more" in repr(rs.Windows(data[:5], steps=64))
    with pytest.warns(UserWarning, match="Most steps are in no transition.*Lower history="):
        rs.Transitions(dataset_of([counting(2), counting(3, resumed=True)]), history=4)


def test_stats_of_a_padded_batch_with_positions(data):
    sampler = rs.Windows(data, steps=3, pad=(2, 0), fields={"observations": [0, 1]})
    batch = sampler.take(range(5))
    with pytest.raises(rs.ReplayStoreError, match=r"padding.*batch\['valid_states'\]\[:, positions\]"):
        rs.Stats.of(batch)
    advised = rs.Stats.of({"observations": batch["observations"][batch["valid_states"][:, [0, 1]]]})
    assert advised["observations"].count == 7
    assert rs.Stats.of(sampler.take([2, 3]))["observations"].count == 4  # no padding in these


def test_stats_of_skipped_frames_leave_padding_out(data):
    batch = rs.Windows(data, steps=2, frameskip=2, pad=(1, 0)).take([0])
    found = rs.Stats.of(batch, leading={"actions": 3})["actions"]
    assert (found.count, found.mean) == (2, 10.5)


def test_a_normalizer_that_normalises_nothing(data):
    normalizer, x = rs.Normalizer(data.stats()), np.ones(2)
    nested = rs.Normalizer.from_values({"observations/arm": (0, 2)})
    frames = dataset_of([{"observations": np.zeros((3, 4), np.uint8)}])
    for call in (
        lambda: normalizer({"obs": x}),
        lambda: normalizer.inverse({"obs": x}),
        lambda: nested({"observations": {"leg": x}}),
        lambda: nested({"leg": x}, field="observations"),
        lambda: rs.Transitions(frames, normalize=True),
        lambda: rs.Windows(frames, steps=1, normalize=frames.stats()),
        lambda: rs.Transitions(data, fields=["actions"], normalize=True),
        lambda: setattr(rs.Transitions(data, fields=["actions"]), "normalizer", normalizer),
    ):
        with pytest.warns(UserWarning, match="Nothing is normalised") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]
    assert nested({"arm": x, "leg": x})["arm"].tolist() == [0.5, 0.5]
    assert rs.Transitions(frames, normalize=["observations"]).sample(1)["observations"].dtype == np.float32


def test_a_mix_that_cannot_follow_its_stores_warns_once(data):
    writer = rs.create(None, val_fraction=0)
    writer.add_episode(**counting(5))
    fixed, live = rs.Transitions(writer.dataset()[:]), rs.Transitions(writer.dataset())
    frozen, mix = rs.Mix([fixed], [1]), rs.Mix([live, fixed, rs.Transitions(data[:])], [1, 1, 1])
    mix.refresh()
    for sampler, message in ((frozen, "No sampler of this Mix"), (mix, r"samplers \[1\] .* new episodes")):
        writer.add_episode(**counting(5))
        with pytest.warns(UserWarning, match=message):
            sampler.refresh()
        sampler.refresh()
    assert (len(fixed), len(live)) == (5, 15)
    assert mix.stats()["actions"].count == 20  # of the newest snapshot of each store


@pytest.mark.parametrize("iterated", [False, True])
def test_a_mix_warns_when_one_sampler_changes_its_scale_alone(iterated):
    episodes = [{"observations": np.arange(start, start + 6, dtype="f4")} for start in (10, 50)]
    demos, replay = (rs.Transitions(dataset_of([episode])) for episode in episodes)
    mix = rs.Mix([demos, replay], [1, 1])
    draw = mix.batches(4).__next__ if iterated else lambda: mix.sample(4)
    draw()
    replay.normalizer = rs.Normalizer(replay.stats())
    with pytest.warns(UserWarning, match="raw and normalised rows") as caught:
        draw()
    assert caught[0].filename == __file__
    demos.normalizer = rs.Normalizer(demos.stats())  # a scale for each store is allowed
    draw()
    separate = mix.state_dict()

    mix.normalizer = rs.Normalizer(mix.stats())
    replay.refresh(renormalize=True)
    with pytest.warns(UserWarning, match="no longer share one normalizer"):
        draw()

    mix.normalizer = rs.Normalizer(mix.stats())
    mix.refresh(renormalize=True)
    draw()
    mix.load_state_dict(separate)
    mix.sample(4)


def test_the_advice_for_a_mix_of_dtypes_works():
    def build(**options):
        episodes = [{"observations": np.full(4, 3, dtype), "actions": np.ones(3, dtype)} for dtype in ("f4", "f8")]
        goals = {"goal": rs.Goals("final")}
        return rs.Mix([rs.Transitions(dataset_of([one]), goals=goals, **options) for one in episodes], [1, 1])

    with pytest.raises(rs.ReplayStoreError, match="float32 and float64") as caught:
        build()
    values = ast.literal_eval(re.search(r"from_values\((.*)\)", str(caught.value))[1])
    batch = build(normalize=rs.Normalizer.from_values(values)).sample(2)
    assert [batch[key].tolist() for key in ("next_observations", "goal", "actions")] == [[3, 3], [3, 3], [1, 1]]


def test_the_advice_for_priorities_on_a_grown_store_works():
    writer = rs.create(None)
    writer.add_episode(**counting(5))
    saved = rs.Prioritized(rs.Transitions(writer.dataset()))
    writer.add_episode(**counting(5))
    with pytest.raises(rs.ReplayStoreError, match="version="):
        rs.Prioritized(rs.Transitions(writer.dataset())).load_state_dict(saved.state_dict())
    restored = rs.Prioritized(rs.Transitions(rs.open(writer.path, version=saved.data.version)))
    restored.load_state_dict(saved.state_dict())
    assert restored.sample(9)["index"].tolist() == saved.sample(9)["index"].tolist()


def test_windows_of_episodes_without_a_last_observation_are_counted_as_the_migration_guide_says():
    data = dataset_of([{"observations": np.zeros(20), "actions": np.zeros(20)}])
    assert len(rs.Windows(data, steps=16)) == (20 - 16 + 1) - 1
    assert len(rs.Windows(data, steps=16, pad=(1, 7))) == 20 - 16 + 1 + 1 + 7


@pytest.mark.parametrize("wrap", [lambda one: one, rs.Prioritized, lambda one: rs.Mix([one], [1])])
@pytest.mark.parametrize("is_live", [False, True])
def test_renormalize_without_a_normalizer(wrap, is_live):
    with rs.create(None, val_fraction=0) as writer, rs.Recorder(writer) as recorder:
        writer.add_episode(**counting(3))
        sampler = wrap(rs.Transitions(recorder.live() if is_live else writer.dataset()))
        sampler.refresh()
        with pytest.warns(UserWarning, match="no normalizer to refit") as caught:
            sampler.refresh(renormalize=True)
        assert [warning.filename for warning in caught] == [__file__]
        sampler.normalizer = rs.Normalizer(sampler.stats())
        sampler.refresh(renormalize=True)
