"""`save` and `copy` with `compression` and `resize`."""

import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.dataset import view_of
from replaystore.storage.columns import base
from replaystore.storage.media.resizing import resize
from replaystore.transfer import copying, resumable
from tests.storage.media import stored, videos
from tests.storage.media.stored import TOP, WRIST


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return stored.store(tmp_path_factory.mktemp("recoding") / "old")


def saved(data, path, **options):
    data.save(path, **options)
    assert rs.verify(path).ok
    return rs.open(path)


def compressions(data):
    return [data.fields[name].compression for name in (TOP, WRIST, "actions", "subtask")]


def lossy_fields(data):
    return [name for name, field in data.fields.items() if view_of(data).options.lossy_settings(field)]


@pytest.mark.parametrize(
    ("compression", "expected"),
    [
        ("auto", ["zstd", "zstd", "raw", "text"]),
        ("zstd", ["zstd", "zstd", "zstd", "text"]),
        ("png", ["png", "png", "raw", "text"]),
        ({"observations": "auto", WRIST: "raw"}, ["zstd", "raw", "raw", "text"]),
    ],
)
def test_lossless_recoding_keeps_every_value(data, tmp_path, compression, expected):
    new = saved(data, tmp_path / "new", compression=compression)
    assert compressions(new) == expected
    assert not lossy_fields(new)
    np.testing.assert_equal(list(new), list(data))


@pytest.mark.parametrize("name", ["new", "new.zip"])
def test_only_what_is_named_and_differs_is_coded_again(data, tmp_path, name):
    new = saved(data, tmp_path / name, compression="video")
    assert compressions(new) == ["video", "video", "raw", "text"]
    assert stored.files(new, TOP) == stored.files(data, TOP)
    assert videos.psnr(new[2]["observations"]["wrist"], data[2]["observations"]["wrist"]) > 20
    worse = saved(data, tmp_path / f"worse-{name}", compression={TOP: "video:crf=45"})
    assert len(stored.files(worse, TOP)[0]) < len(stored.files(data, TOP)[0])
    assert stored.files(worse, WRIST) == stored.files(data, WRIST)
    assert lossy_fields(worse) == [TOP, WRIST]


@pytest.mark.parametrize("compression", ["auto", stored.LOSSY])
@pytest.mark.parametrize("lacks_last", [False, True])
def test_resized_pictures_lose_nothing_more(tmp_path, compression, lacks_last):
    data = stored.store(tmp_path / "old", compression, lacks_last=lacks_last, sync=False)
    pieces = data[::-1].partition({"early": 0.5, "late": 0.5}, along="time")["late"]
    new = saved(pieces, tmp_path / "new", resize=(10, 14))
    assert not lossy_fields(new)
    assert new.lengths.tolist() == pieces.lengths.tolist()
    view = view_of(pieces)
    for episode, old, start in zip(new, pieces, view.spans.starts("state"), strict=True):
        wrist = [resize(frame, (10, 14)) for frame in old["observations"]["wrist"]]
        np.testing.assert_array_equal(episode["observations"]["wrist"], wrist)
        top = view.column(TOP).resized((10, 14)).take(start + np.arange(len(wrist)))
        np.testing.assert_array_equal(episode["observations"]["top"], top)


def test_what_states_the_old_size_is_left_out_with_a_warning(tmp_path):
    env = {"id": "Arm-v0", "observation_space": {"type": "Dict"}, "action_space": {"type": "Box"}}
    data = stored.store(tmp_path / "old", "auto", attrs={"env": env, "fps": 5}, sync=False)
    with rs.append(tmp_path / "old", sync=False) as writer:
        writer.save_stats("all", data.stats([TOP, WRIST, "actions"]))
    with pytest.warns(UserWarning, match="observation_space"), pytest.warns(UserWarning, match="'all'.*top"):
        new = saved(rs.open(tmp_path / "old"), tmp_path / "new", resize={TOP: (16, 16)}, compression="video")
    assert new.attrs == {"env": {"id": "Arm-v0", "action_space": {"type": "Box"}}, "fps": 5}
    assert new.stored_stats("all") == data.stats([WRIST, "actions"])
    assert stored.rate_of(stored.files(new, TOP)[0]) == 5


@pytest.mark.parametrize("compression", ["raw", "video"])
def test_damage_is_not_resized_into_a_sound_copy(tmp_path, compression):
    data = stored.store(tmp_path / "old", compression)
    [shard] = (tmp_path / "old").glob("observations.top" + ("/c.*" if compression == "raw" else "=bytes/c.*"))
    content = bytearray(shard.read_bytes())
    marker = data[0]["observations"]["top"][0].tobytes() if compression == "raw" else b"ftyp"
    content[content.index(marker)] ^= 1  # no decoder reads a clip's first box
    shard.write_bytes(content)
    with pytest.raises(rs.errors.DamagedStoreError, match="episode 0"):
        rs.open(tmp_path / "old").save(tmp_path / "new", resize=(8, 8))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": {"observations/side": "video"}}, "no field 'observations/side'"),
        ({"compression": {"actions": "video"}}, "video holds pictures"),
        ({"compression": {"subtask": "raw"}}, "text field"),
        ({"compression": "video:codec=av1"}, "at least 64"),
        ({"resize": {"actions": (8, 8)}}, "applies to pictures"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(data, tmp_path, options, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        data.save(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("first", [{}, {"resize": (8, 8)}, {"resize": (12, 12), "compression": "jpeg:quality=5"}])
def test_a_copy_that_was_begun_with_other_arguments_is_not_continued(data, tmp_path, monkeypatch, first):
    add_stored = copying.add_stored

    def add_once(*arguments):
        add_stored(*arguments)
        if len(copying.open_copy(arguments[0].folder.location).spans):
            raise KeyboardInterrupt

    monkeypatch.setattr(resumable, "COMMIT_BYTES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(copying, "add_stored", add_once)
        with pytest.raises(KeyboardInterrupt):
            data.save(tmp_path / "new.zip", **first)
    options = {"resize": (12, 12), "compression": "jpeg"}
    expected = saved(data, tmp_path / "direct", **options)
    assert saved(data, tmp_path / "new.zip", **options).fingerprint == expected.fingerprint


def test_a_long_episode_is_recoded_in_bounded_memory(tmp_path, monkeypatch):
    frames = np.zeros((200, 96, 96, 3), np.uint8)
    with rs.create(None, compression="video") as writer:
        writer.add_episode(observations=frames)
        monkeypatch.setattr(base, "BLOCK_BYTES", 1 << 17)
        tracemalloc.start()
        try:
            writer.dataset().save(tmp_path / "new", compression="video:crf=30")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < frames.nbytes / 2


def test_the_command_recodes_and_resizes(data, tmp_path):
    command = ["copy", view_of(data).location, str(tmp_path / "new")]
    for flags, message in [
        (["--resize", "8"], "HEIGHTxWIDTH"),
        (["--resize", "8x8", "--skip-damaged"], "Rescue first"),
    ]:
        assert message in CliRunner().invoke(main, command + flags).stderr
    result = CliRunner().invoke(main, [*command, "--resize", f"{TOP}=8x12", "--compression", f"{TOP}=jpeg:quality=50"])
    assert result.exit_code == 0, result.stderr
    new = rs.open(tmp_path / "new")
    assert (new.fields[TOP].shape, new.fields[TOP].compression) == ((8, 12, 3), "jpeg")
    assert stored.files(new, WRIST) == stored.files(data, WRIST)


def test_an_upload_is_continued_only_with_the_same_arguments(data, s3):
    s3.fail(503, "/zarr.json$", method="PUT", skip=5, times=np.inf)
    with pytest.raises(rs.errors.StorageError, match="503"):
        data.save(s3.address, resize={TOP: (8, 8)})
    s3.reset()
    with pytest.raises(FileExistsError, match="unfinished upload"):
        data.save(s3.address, resize={TOP: (8, 12)})
    new = saved(data, s3.address, resize={TOP: (8, 8)})
    assert new[2]["observations"]["top"].shape == (9, 8, 8, 3)
    assert stored.files(new, WRIST) == stored.files(data, WRIST)


def test_assigned_text_and_pictures_are_saved_without_loss_beside_video(tmp_path):
    data = stored.store(tmp_path / "old", "video", sync=False)
    words = [f"step № {t}" for t in range(data.num_steps)]
    data = data.assign(words=words, masks=np.ones((data.num_steps, 16, 16, 3), np.uint8))
    data.save(tmp_path / "new")
    new = rs.open(tmp_path / "new")
    assert [text for episode in new for text in episode["words"]] == words
    assert new.fingerprint == data.fingerprint
    assert "raw (lossy)" not in repr(new)
