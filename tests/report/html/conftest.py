import numpy as np
import pytest

from tests.report.recordings import MARKUP, filmed, stored


@pytest.fixture(scope="session")
def marked_up(tmp_path_factory):
    name = MARKUP.replace("/", "")
    episodes = [filmed(seed, 5) for seed in range(4)]
    for episode in episodes:
        episode["observations"] = {name: episode["observations"]["camera"]}
        episode |= {
            "metadata": {MARKUP[:50]: MARKUP + "!", "task": MARKUP},
            "split": "<i id=planted>",
            name: np.full(5, np.nan),
        }
        episode["subtask"] = [MARKUP, MARKUP, "", "抓\n<!--<script>", "last"]
    attrs = dict.fromkeys(["description", "license", "citation"], MARKUP)
    attrs["description"] += "\n\n**bold** [web](https://example.org) [bad](javascript:alert(1)) ![a](file:///a.png)"
    attrs |= {"env": {"id": MARKUP}, "column_names": {"actions": [MARKUP, "b"]}}
    return stored(episodes, tmp_path_factory.mktemp("private") / "<i id=planted>", attrs=attrs)
