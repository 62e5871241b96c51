"""Reading RLDS datasets."""

import zlib

import numpy as np
import pytest

from replaystore._nesting import flatten
from tests.formats import makers
from tests.formats.makers import column, ends, features_dict, said, tensor

pytestmark = pytest.mark.usefixtures("no_other_warnings")


def rlds(folder):
    depth = np.linspace(0, 1, 16 * 16, dtype=np.float32).reshape(16, 16, 1)
    seen = features_dict(
        state=tensor("float64", 2),
        packed=tensor("int16", 2, encoding="zlib"),
        rgb={"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"}},
        depth={"image": {"shape": {"dimensions": ["16", "16", "1"]}, "dtype": "float32"}},
        points=tensor("float32", -1),
    )
    steps = {"observation": seen, "action": features_dict(move=tensor("int64")), "instruction": {"text": {}}}
    steps |= {"reward": tensor("float32"), "discount": tensor("float32"), "is_first": tensor("bool")}
    steps |= {"is_last": tensor("bool"), "is_terminal": tensor("bool")}

    def episode(last_reward, is_terminal):
        n = np.arange(3)
        seen = {"state": np.c_[n, n] + 0.5, "packed": [zlib.compress(np.int16([k, -k]).tobytes()) for k in n]}
        seen |= {"rgb": [makers.encoded(np.full((16, 16, 3), k, np.uint8)) for k in n]}
        seen |= {"depth": [makers.encoded(depth.view(np.uint8))] * 3}
        flags = {"is_first": n == 0, "is_last": n == 2, "is_terminal": (n == 2) & is_terminal}
        rest = {"action/move": [-1, 2, 0], "reward": [1.0, 2, last_reward], "discount": [1.0] * 3}
        tree = {"steps": {"observation": seen, "instruction": [b"go"] * 3, **flags, **rest}}
        return flatten(tree) | {"episode_metadata/path": [b"a/b"]}

    splits = {"train": [[episode(0, True), episode(0, False)], [episode(5, True)]], "val": [[episode(0, True)]]}
    return makers.rlds(folder, steps, splits, episode_metadata=features_dict(path={"text": {}})), depth


@pytest.mark.filterwarnings("ignore:.*no fixed shape", "ignore:.*has an action or a reward")
def test_rlds(tmp_path, convert):
    folder, depth = rlds(tmp_path / "toy")
    data = convert(folder)
    assert column(data, "rewards") == [[1, 2, 0], [1, 2, 0], [1, 2, 5], [1, 2, 0]]  # one last reward makes all steps
    assert (ends(data), data.table()["split"].tolist()) == ([True, False, True, True], ["train"] * 3 + ["val"])
    seen = data[0]["observations"]
    assert (seen["state"][:, 0].tolist(), seen["packed"][:, 1].tolist()) == ([0.5, 1.5, 2.5], [0, -1, -2])
    assert (seen["rgb"][:, 0, 0, 0].tolist(), seen["depth"][1].tolist()) == ([0, 1, 2], depth.tolist())
    assert (column(data, "actions/move")[0], data[0]["metadata"]) == (
        [-1, 2, 0],
        {"path": "a/b", "instruction": "go", "task": "go"},
    )
    assert "has an action or a reward" in said(data, "assumed")
    assert "points" in said(data, "left_out")


@pytest.mark.filterwarnings("ignore:.*no fixed shape", "ignore:.*has an action or a reward")
def test_rlds_that_is_damaged(tmp_path, convert, refused):
    folder, _ = rlds(tmp_path / "toy")
    shard = folder / "toy-train.tfrecord-00000-of-00002"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-20])
    refused(folder, "the end of toy-train.tfrecord-00000.*1 episode")
    assert len(convert(folder, partial=True)) == 3
    shard.write_bytes(whole[:50] + bytes([whole[50] ^ 1]) + whole[51:])
    refused(folder, "checksum is wrong", partial=True)
