import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import zarr

import replaystore as rs
from replaystore import errors
from replaystore.storage.system.memory import address_of
from tests.servers.stores import assert_same, batches, write_store


@pytest.fixture
def packed(local, tmp_path):
    local.save(tmp_path / "out" / "walk.zip")
    return tmp_path / "out" / "walk.zip"


def zip_by_hand(folder, path, top="", compression=zipfile.ZIP_STORED, mode="w"):
    with zipfile.ZipFile(path, mode, compression, compresslevel=1) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, top + file.relative_to(folder).as_posix())
    return path


def test_a_zip_is_sampled_where_it_lies(packed, local, tmp_path):
    data = rs.open(packed)
    assert_same(data, local)
    assert_same(pickle.loads(pickle.dumps(data)), local)
    assert rs.verify(packed).ok
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [packed]
    assert address_of(data._view.column("rewards")._resident.pages[0].view) % 64 == 0
    with pytest.raises(FileExistsError):
        local.save(packed)
    with pytest.raises(errors.InvalidValueError, match="local folder"):
        rs.append(packed)
    assert len(rs.open(packed.as_uri())) == len(rs.open(packed.rename(tmp_path / "download"))) == len(local)


def test_zarr_and_zip_tools_read_it(packed, local, tmp_path):
    with zarr.storage.ZipStore(packed, mode="r") as store:
        camera = zarr.open_group(store, mode="r")["observations.camera"][:]
    np.testing.assert_array_equal(camera, np.concatenate([episode["observations"]["camera"] for episode in local]))
    shutil.unpack_archive(packed, tmp_path / "unpacked")
    assert_same(rs.open(tmp_path / "unpacked"), local)


def test_no_episodes(local, tmp_path):
    local[:0].save(tmp_path / "none.zip")
    assert len(rs.open(tmp_path / "none.zip")) == 0 and rs.open(tmp_path / "none.zip").fields == local.fields


def test_at_a_url(packed, local, web):
    shutil.copy(packed, web.folder)
    data = rs.open(address := f"{web.url}/walk.zip?download=1")
    data.table()
    assert web.sent() < packed.stat().st_size / 4
    assert_same(pickle.loads(pickle.dumps(data)), local)
    assert web.sent() < packed.stat().st_size * 1.02
    web.stop()
    with pytest.warns(UserWarning, match="cached version"):
        assert_same(rs.open(address), local)


@pytest.mark.parametrize("top", ["", "walk.zarr/", "my data/walk.zarr/", "walk.zarr\\"])
def test_a_zip_by_another_tool(original, local, tmp_path, top):
    path = zip_by_hand(original, tmp_path / "BY-HAND.ZIP", top)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"__MACOSX/{top}._zarr.json", b"\0")
    assert_same(rs.open(path), local)


def test_zips_that_cannot_be_sampled_say_what_to_do(original, packed, tmp_path):
    with pytest.raises(errors.InvalidValueError, match=r"compressed zip.*Unpack it"):
        rs.open(zip_by_hand(original, tmp_path / "deflated.zip", "walk/", zipfile.ZIP_DEFLATED))
    with pytest.raises(errors.InvalidValueError, match="'a/', 'b/'"):
        rs.open(zip_by_hand(original, zip_by_hand(original, tmp_path / "two.zip", "a/"), "b/", mode="a"))
    for version in (2, 3):
        zarr.open_group(tmp_path / f"v{version}", mode="w", zarr_format=version)
        with pytest.raises(errors.InvalidValueError, match="replaystore convert"):
            rs.open(zip_by_hand(tmp_path / f"v{version}", tmp_path / f"v{version}.zip", "a/", zipfile.ZIP_DEFLATED))
    np.savez(tmp_path / "arrays.npz", a=[1])
    with pytest.raises(FileNotFoundError, match="replaystore convert"):
        rs.open(tmp_path / "arrays.npz")
    for size in (100_000, 10, 0):
        os.truncate(packed, size)
        with pytest.raises(errors.DamagedStoreError, match="download it again"):
            rs.open(packed)


def test_a_damaged_directory_is_refused_or_harmless(local, tmp_path):
    local[:1].save(path := tmp_path / "one.zip")
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in random.integers(len(whole) - 2000, len(whole), 150):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            np.testing.assert_equal(rs.open(path)[0], local[0])
        except rs.ReplayStoreError:
            refused += 1
    assert 10 < refused < 150


def test_a_replaced_zip_is_an_error(packed, web, original, tmp_path):
    other = write_store(tmp_path / "other.zarr", seed=1, episodes=5)
    zip_by_hand(original, web.folder / "walk.zip")
    for data, path in [(rs.open(packed), packed), (rs.open(f"{web.url}/walk.zip"), web.folder / "walk.zip")]:
        zip_by_hand(other, path)
        with pytest.raises(errors.StaleSnapshotError, match="Open it again"):
            batches(data)
