import json
import subprocess
import sys
from inspect import signature

import numpy as np
import pytest
from gymnasium import spaces

from replaystore import ReplayStoreError
from replaystore._spaces import from_json, to_json

SPACES = [
    spaces.Box(-np.inf, np.inf, (17,), np.float64),
    spaces.Box(np.float32([-0.1, -np.inf]), np.float32([np.inf, 4.8])),
    spaces.Box(0, 1, (), np.float16),
    spaces.Box(0, 1, (0,)),
    spaces.Box(0, 1, (3,), bool),
    spaces.Box(0, 2**64 - 1, (2,), np.uint64),
    spaces.Box(np.int16([[0], [1]]).repeat(3, 1), 9, (2, 3), np.int16),
    spaces.Discrete(5, start=-2),
    *([spaces.Discrete(5, dtype=np.int8)] if "dtype" in signature(spaces.Discrete.__init__).parameters else []),
    spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, 1], [0, 1]]),
    spaces.MultiBinary(4),
    spaces.MultiBinary([2, 3]),
    spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]))]),
]
BOX = {"type": "Box", "shape": [2], "dtype": "float32", "low": 0, "high": 1}


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_a_space_comes_back_from_strict_json(space):
    back = from_json(json.loads(json.dumps(to_json(space), allow_nan=False)))
    assert back == space
    assert repr(back) == repr(space)


def test_image_spaces_stay_tiny():
    assert to_json(spaces.Box(0, 255, (210, 160, 3), np.uint8))["high"] == 255
    high = np.broadcast_to(np.float32([1, 1, 1, np.inf]), (128, 128, 4))
    assert to_json(spaces.Box(0, high, high.shape))["high"] == [1, 1, 1, "inf"]


def test_a_space_without_a_fixed_shape_is_refused():
    with pytest.raises(ReplayStoreError, match="one is a Sequence"):
        to_json(spaces.Dict(goals=spaces.Sequence(spaces.Discrete(9))))


def nested(depth):
    return {"type": "Tuple", "spaces": [nested(depth - 1)]} if depth else BOX


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (None, "expected a 'type'"),
        ({"type": "Graph"}, "expected a 'type'"),
        ({"type": "Dict", "spaces": [BOX]}, "expected a 'type'"),
        ({"type": "Box"}, "has no 'shape'"),
        (BOX | {"dtype": "object"}, "dtype must name"),
        (BOX | {"shape": [-1]}, "list of sizes"),
        (BOX | {"shape": [10**6, 10**6]}, "more than 67,108,864 values"),
        ({"type": "Tuple", "spaces": [{"type": "MultiBinary", "shape": [2**25]}] * 3}, "more than 67,108,864 values"),
        (BOX | {"low": [0, 0, 0]}, "broadcast"),
        (BOX | {"low": "nan"}, "not a valid float32 value"),
        (BOX | {"low": 2}, "low"),
        (BOX | {"dtype": "uint8", "high": 256}, "256"),
        (BOX | {"dtype": "uint8", "high": 0.5}, "not a valid uint8 value"),
        ({"type": "Discrete", "dtype": "int64", "n": 0, "start": 0}, "positive"),
        (nested(20), "nests more than"),
    ],
)
def test_a_malformed_space_is_refused(form, reason):
    with pytest.raises(ReplayStoreError, match=f"does not describe a Gymnasium space: .*{reason}"):
        from_json(form)


def test_gymnasium_is_imported_only_when_used():
    code = "import sys, replaystore._spaces; print('gymnasium' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
