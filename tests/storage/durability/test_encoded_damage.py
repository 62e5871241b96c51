"""Damaged and lying clips, pictures and texts give an error that names the episode, and never another row."""

import io
import itertools
import os
import shutil
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.errors import DamagedStoreError
from replaystore.storage.format import records
from replaystore.storage.format.root import bytes_array
from replaystore.storage.media import clips, decoding, packet_table, rows
from replaystore.transfer.rescue import rescue
from tests.storage.durability import forging
from tests.storage.durability.episodes import (
    ENCODED_OPTIONS,
    check_batch,
    contents,
    encoded_episode,
    files_of,
    tag_of,
    transitions,
)
from tests.storage.media import videos

CAMERA, IMAGE = "observations/camera", "observations/image"
DAMAGES = ("removed", "cut short", "flipped")
HELD = {tag: tag for tag in (0, 1, 3, 4)}


@pytest.fixture
def store(encoded_store):
    return encoded_store


def read_or_refuse(store):
    decoding._tables.clear()  # as in a new process
    with suppress(DamagedStoreError):
        data = rs.open(store)
        for position, tag in enumerate(HELD):
            with suppress(DamagedStoreError):
                assert tag_of(data[position]) == tag
        sampler = transitions(data)
        check_batch(sampler.take(range(len(sampler))), HELD)


def assert_refused(store, name, cause, episode=1):
    """In a read of the episode, and in one of a single row."""
    column = view_of(rs.open(store)).column(name)
    for read in (
        lambda: rs.open(store)[episode],
        lambda: column.take(np.array(forging.rows_of(store, name, episode)[-1:])),
    ):
        with pytest.raises(DamagedStoreError, match=f"episode {episode}") as caught:
            read()
        caught.match(cause)
    assert tag_of(rs.open(store)[0]) == 0


def test_a_shard_of_each_encoded_array_damaged(store, tmp_path, monkeypatch, thorough):
    cases = list(itertools.product([key for key in files_of(store) if "=" in key and "/c.0" in key], DAMAGES))
    for key, damage in cases if thorough else cases[::4]:
        whole = (store / key).read_bytes()
        if damage == "flipped":
            forging.flip(store / key, len(whole) // 4 + 20, 1)
        elif damage == "removed":
            (store / key).unlink()
        else:
            os.truncate(store / key, len(whole) // 2)
        read_or_refuse(store)
        with monkeypatch.context() as patch:
            patch.setattr(decoding.Decoding, "run", lambda self: pytest.fail("something was decoded"))
            found = rescue(store, tmp_path / "rescued")
        assert key in found.damaged_files
        assert contents(tmp_path / "rescued").keys() == HELD.keys() - set(found.damaged_episodes)
        shutil.rmtree(tmp_path / "rescued")
        (store / key).write_bytes(whole)


@pytest.mark.parametrize("name", [CAMERA, IMAGE, "words"])
@pytest.mark.parametrize("column", range(records.INDEX_COLUMNS))
def test_a_flipped_bit_in_the_index_costs_its_own_episode(name, column, store):
    file, offset = forging.place_of(store, name, forging.rows_of(store, name, 1)[-1])
    forging.flip(file, offset + 8 * column, 1)
    assert_refused(store, name, "cannot be read|points outside")
    found = rs.verify(store)
    assert found.damaged_episodes == [1]
    assert str(file.relative_to(store)) in found.damaged_files


def test_a_damaged_frame_number_does_not_become_valid_in_a_saved_piece(tmp_path):
    with rs.create(tmp_path / "store", compression="video") as writer:
        writer.add_episodes({"observations": videos.frames(count, 16, 32)} for count in (21, 2))
    file, offset = forging.place_of(tmp_path / "store", "observations", 18)
    forging.flip(file, offset + 8 * records.FRAME, 1)
    piece = rs.open(tmp_path / "store")[:1].partition({"a": 0.7, "b": 0.3}, along="time")["b"]
    with pytest.raises(DamagedStoreError, match="episode 0"):
        piece.save(tmp_path / "piece")


def foreign_clip(kind, height, width):
    return videos.cut(videos.foreign_video(kind, videos.frames(5, height, width)), 0, 5).file(0)


def restated(**changes):
    return lambda clip: forging.with_table(clip, lambda stream, packets: stream._replace(**changes))


def repacked(column, values):
    return lambda clip: forging.with_table(clip, lambda stream, packets: packets[column].put(range(5), values))


LYING_CLIPS = {
    "another size": (lambda clip: foreign_clip("h264 in BT.709", 32, 16), "32 x 16"),
    "a false size": (lambda clip: restated(height=16)(foreign_clip("h264 in BT.709", 32, 16)), "not the stated size"),
    "a bomb": (lambda clip: restated(height=16, width=16)(foreign_clip("h264 in BT.709", 256, 256)), "FFmpeg"),
    "another codec": (restated(tag=b"vp09"), "not H.264"),
    "a false codec": (restated(tag=b"av01"), "FFmpeg|ends before"),
    "too few frames": (lambda clip: videos.cut(clip, 0, 2).file(0), "no frame 4"),
    "a frame twice": (repacked("frame", [0, 1, 1, 3, 4]), "not numbered"),
    "a huge packet": (repacked("size", 2**32 - 1), "do not fit"),
    "half the packets": (lambda clip: clip[clip.index(b"moov") :], "do not fit|checksum"),
    "no table": (lambda clip: clip[: -int.from_bytes(clip[-4:])] + bytes(4), "cut short"),
    "a playlist": (lambda clip: b"ffconcat version 1.0\nfile other.mp4\n" + bytes(4), "cut short"),
}


@pytest.mark.parametrize("lie", LYING_CLIPS)
def test_a_lying_clip(lie, store):
    forge, cause = LYING_CLIPS[lie]
    assert tag_of(rs.open(store)[1]) == 1  # the true table is in the cache
    clip = forging.read_file(store, CAMERA, forging.rows_of(store, CAMERA, 1)[0])
    forging.replace_files(store, CAMERA, 1, forge(clip), range(5))
    assert_refused(store, CAMERA, cause)


def test_a_frame_that_is_falsely_called_a_keyframe_is_not_decoded_alone(store):
    clip = repacked("is_key", 1)(foreign_clip("h264 with one keyframe", 16, 16))
    forging.replace_files(store, CAMERA, 1, clip, range(5))
    with pytest.raises(DamagedStoreError, match="episode 1"):
        view_of(rs.open(store)).column(CAMERA).take(np.array([forging.rows_of(store, CAMERA, 1)[3]]))


def test_an_av1_packet_cannot_make_the_decoder_return_many_frames():
    true = videos.cut(videos.foreign_video("av1 with long GOPs", videos.frames(9)), 0, 9)
    table = true.packet_table()
    packets = [true.file(0)[start:stop] for start, stop in itertools.pairwise(table.offsets)]
    shown_again = min(packets, key=len)  # a header that shows a frame which is already decoded
    padding = b"\x7a\x81\x01" + bytes(129)  # its size takes two bytes

    def last_frame(last_packet):
        forged = [*packets[:-1], last_packet]
        entries = [(len(data), k, packet_table.packet_checksum(data), k == 0) for k, data in enumerate(forged)]
        box = packet_table.encode(table.format, 0, entries)
        clip = clips.Clip(b"".join(forged) + box, len(box), np.arange(9))
        return np.asarray(rows.EncodedRows.from_clip(clip, np.array([8]), true.row_shape, "a clip"))

    np.testing.assert_array_equal(last_frame(padding + packets[-1]), true[8:])
    with pytest.raises(rs.ReplayStoreError, match="more than 16 frames"):
        last_frame(padding + packets[-1] + shown_again * 16)
    with pytest.raises(rs.ReplayStoreError, match="8,192 units"):
        last_frame(b"\x7a\0" * 8192 + packets[-1])


def test_a_clip_whose_boxes_name_no_codec_is_not_cut(store, tmp_path):
    clip = forging.read_file(store, CAMERA, forging.rows_of(store, CAMERA, 1)[0])
    forging.replace_files(store, CAMERA, 1, clip.replace(b"avc1\0", b"none\0", 1).replace(b"avcC", b"free"), range(5))
    piece = rs.open(store).select([1]).partition({"a": 0.6, "b": 0.4}, along="time")["b"]
    with pytest.raises(DamagedStoreError, match="episode 1"):
        piece.save(tmp_path / "piece")


def picture(kind, shape=(4, 6), **options):
    file = io.BytesIO()
    Image.fromarray(np.ones(shape, np.uint8)).save(file, kind, **options)
    return file.getvalue()


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_claiming(side):
    data = picture("PNG")
    return data[:8] + png_chunk(b"IHDR", struct.pack(">II", side, side) + data[24:29]) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        pytest.param(IMAGE, picture("PNG", (6, 4)), r"holds uint8\[6, 4, 1\]", id="another size"),
        pytest.param(IMAGE, picture("JPEG", (4, 6, 3)), r"holds uint8\[4, 6, 3\]", id="other channels"),
        pytest.param(IMAGE, picture("TIFF"), "not a JPEG or PNG", id="another format"),
        pytest.param(IMAGE, picture("PNG")[:45], "cannot decode", id="cut short"),
        pytest.param(IMAGE, picture("PNG")[:-12] + png_chunk(b"iCCP", b"a\0"), "cannot decode", id="a bad last chunk"),
        pytest.param(IMAGE, b"", "not a JPEG or PNG", id="empty"),
        pytest.param(IMAGE, png_claiming(10_000), "10000", id="a bomb"),
        pytest.param(IMAGE, png_claiming(2**30), "not a JPEG or PNG", id="a larger bomb"),
        pytest.param("words", b"\xff", "utf-8", id="not UTF-8"),
    ],
)
def test_a_lying_picture_or_text(name, data, cause, store):
    forging.replace_files(store, name, 1, data)
    assert_refused(store, name, cause)


def test_a_store_cannot_plant_a_table_for_another_by_forging_its_checksum(store, tmp_path, monkeypatch):
    """XXH3 is not made to resist that. Here the forger's table is simply given the checksum of the true one."""
    forged = shutil.copytree(store, tmp_path / "forged")
    digest, start, size, _ = forging.read_index(store, CAMERA, 0).tolist()
    clip = forging.with_table(forging.read_file(store, CAMERA, 0), lambda stream, _: stream._replace(width=2))
    assert len(clip) == size
    forging.write_bytes(forged, bytes_array(CAMERA), start, clip)
    data = rs.open(forged)
    with monkeypatch.context() as patch, pytest.raises(DamagedStoreError, match="16 x 2"):
        patch.setattr(records, "checksum", lambda blocks: digest)
        view_of(data).column(CAMERA).read(0, 1)
    assert contents(store) == HELD


def test_rows_cannot_have_the_same_bytes_read_again_and_again(store, tmp_path):
    end = forging.root_of(store).byte_extents[IMAGE][1]
    for k, row in enumerate(forging.rows_of(store, IMAGE, 1)):
        forging.write_index(store, IMAGE, row, [0, k, end - k, records.NOT_A_CLIP])
    forging.reseal(store, IMAGE, 1)
    assert rs.verify(store).damaged_episodes == [1]
    with pytest.raises(DamagedStoreError, match=r"episode 1.*overlap"):
        rs.open(store).save(tmp_path / "copy")


@pytest.mark.parametrize("task_bytes", [1, 1 << 20])
def test_episodes_cannot_have_the_same_bytes_read_again_and_again(task_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("replaystore.storage.integrity.scan._TASK_BYTES", task_bytes)
    path = tmp_path / "store"
    with rs.create(path, sync=False) as writer:
        writer.add_episodes({"observations": [0, 0], "words": ["abc"]} for _ in range(6))
    for row in range(6):
        forging.write_index(path, "words", row, [records.checksum([b"abc" * 6]), 0, 18, records.NOT_A_CLIP])
        forging.reseal(path, "words", row)
    for use in (lambda: rs.verify(path), lambda: rs.open(path).save(tmp_path / "copy")):
        with pytest.raises(DamagedStoreError, match="episode 4, claim far more bytes"):
            use()


def test_options_that_do_not_suit_a_field_are_refused(store):
    forging.edit_root(store, lambda state: state["fields"][1].update(dtype="uint16"))
    forging.edit_root(store, lambda state: state["options"]["compression"].update({IMAGE: "jpeg"}))
    with pytest.raises(rs.ReplayStoreError, match="lossy coding"):
        rs.append(store).add_episode(**encoded_episode(5))


def test_long_texts_are_decoded_in_bounded_blocks(monkeypatch):
    monkeypatch.setattr(rows, "_DECODED_BLOCK_BYTES", 2500)
    texts = rows.EncodedRows.from_files("text", [b"a" * 1000] * 5, (), np.dtypes.StringDType(), "words")
    assert [len(block) for block in texts.decoded_blocks()] == [2, 2, 1]


@pytest.mark.parametrize("keep_episodes", [None, 3])
def test_a_rescue_without_the_root_decodes_nothing(keep_episodes, tmp_path, small_shards, monkeypatch):
    writer = rs.create(tmp_path / "store", sync=False, keep_episodes=keep_episodes, **ENCODED_OPTIONS)
    writer.add_episodes(map(encoded_episode, range(11)))
    writer.delete(9)
    before = writer.dataset()
    held, fields, fingerprint = contents(before), before.fields, before.fingerprint
    (tmp_path / "store/zarr.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(decoding.Decoding, "run", lambda self: pytest.fail("something was decoded"))
        assert list(rescue(tmp_path / "store", tmp_path / "rescued").damaged_files) == ["zarr.json"]
    rescued = rs.open(tmp_path / "rescued")
    assert (contents(rescued), rescued.fields, rescued.fingerprint) == (held, fields, fingerprint)


def test_versions_refresh_and_delete(store):
    old = rs.open(store)
    sampler = transitions(old)
    check_batch(sampler.sample(8), HELD)
    with rs.append(store, sync=False) as writer:
        writer.add_episode(**encoded_episode(5))
        writer.delete(0)
    then, now = rs.open(store, version=old.version), {tag: tag for tag in (1, 3, 4, 5)}
    assert contents(old) == contents(then) == HELD
    assert contents(old.refresh()) == now
    assert contents(rs.open(store, version=1)) == HELD | {2: 2}
    sampler.refresh()
    check_batch(sampler.take(range(len(sampler))), now)
