"""Run the named sections, or all, each in a process of its own, and then write the page.

python -m benchmarks [SECTION ...]
"""

import json
import os
import subprocess
import sys

from benchmarks import goals, page
from benchmarks.recordings import DATA

TOGETHER = [  # the tables and the chart that these make need them all
    *("states.transitions", "states.three_steps", "states.hindsight", "states.windows", "states.priorities"),
    *("writing.appending", "writing.recording", "pixels.atari", "pixels.rgb", "pixels.chunking"),
    *("cold.exact", "cold.blocks", "cold.mixing", "cold.moments"),
    *("scale.growth", "scale.ten_million", "scale.start_up", "sharing.run", "cluster.run"),
]
SECTIONS = [  # each of the others returns a table of goals
    *TOGETHER,
    *("video.sampling", "video.moving"),
    *("takes.long_take", "takes.kills"),
    "rollouts.adding",
    *("many_stores.sampling", "many_stores.copying"),
    "steps.cost",
    "derived.cost",
    *("online.newest_step", "online.priorities", "online.many", "online.stable_baselines"),
    "edits.run",
]
RESULTS = DATA / "results.json"
_RUN = "import json, sys, benchmarks.{0} as m; json.dump(m.{1}(), open(sys.argv[1], 'w'))"


def main(sections):
    if unknown := set(sections) - {*SECTIONS, "page"}:
        sys.exit(f"No section {min(unknown)!r}. Choose from: {' '.join(SECTIONS)} page")
    DATA.mkdir(exist_ok=True)
    results = json.loads(RESULTS.read_text()) if sections and RESULTS.exists() else {}
    for section in sections or SECTIONS:
        if section != "page":
            os.sync()
            subprocess.run([sys.executable, "-c", _RUN.format(*section.split(".")), DATA / "last.json"], check=True)
            results[section] = json.loads((DATA / "last.json").read_text())
            RESULTS.write_text(json.dumps(results))
            print(
                section,
                json.loads(json.dumps(results[section]), parse_float=lambda x: float(f"{float(x):.4g}")),
                flush=True,
            )
            if section not in TOGETHER:
                page.replace_table(section, page.table(goals.HEAD, results[section]))
    if results.keys() >= set(TOGETHER):
        page.write(results)


if __name__ == "__main__":
    main(sys.argv[1:])
