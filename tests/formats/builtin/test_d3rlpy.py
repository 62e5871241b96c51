"""Reading d3rlpy files."""

import numpy as np
import pytest

from tests.formats import makers
from tests.formats.makers import column, ends

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6)


@pytest.mark.filterwarnings("ignore:.*Episodes without a step")
def test_old_d3rlpy_ends_only_at_episode_terminals(tmp_path, convert):
    arrays = {"observations": N[:, None], "actions": N * 1.0, "rewards": N, "discrete_action": True, "version": "1.0"}
    arrays |= {"terminals": [0.0, 1, 1, 0, 0, 0], "episode_terminals": [0.0, 0, 1, 0, 1, 0]}
    data = convert(path := makers.hdf5(tmp_path / "old.h5", arrays))
    assert (column(data, "actions"), ends(data)) == ([[0, 1, 2], [3, 4], [5]], [True, False, False])
    assert data.fields["actions"].dtype == np.int64
    assert column(convert(path, alignment="late-rewards"), "rewards") == [[1, 2], [4]]


def test_new_d3rlpy(tmp_path, convert):
    arrays = {"columns": [b"observations", b"actions", b"rewards", b"terminated"], "num_episodes": 2, "version": "2.1"}
    for k, n in enumerate((N[:2, None], N[2:, None])):
        arrays |= {f"observations_{k}_0": n, f"observations_{k}_1": -n, f"actions_{k}": n, f"rewards_{k}": n * 0.5}
        arrays[f"terminated_{k}"] = k == 1
    data = convert(makers.hdf5(tmp_path / "new.h5", arrays))
    assert (column(data, "actions"), ends(data)) == ([[0, 1], [2, 3, 4, 5]], [False, True])
    assert column(data, "observations/1")[0] == [[0], [-1]]
