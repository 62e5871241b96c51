"""Run the named sections, or all, each in a process of its own, and then write the page.

python -m benchmarks [SECTION ...]
"""

import json
import os
import subprocess
import sys

from benchmarks import page, tables
from benchmarks.recordings import DATA

SECTIONS = [*dict.fromkeys(section for sections in tables.TABLES.values() for section in sections), "pixels.chunking"]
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
            found = (DATA / "last.json").read_text()
            results[section] = json.loads(found)
            RESULTS.write_text(json.dumps(results))
            print(section, json.loads(found, parse_float=lambda x: float(f"{float(x):.4g}")), flush=True)
    page.write(results)


if __name__ == "__main__":
    main(sys.argv[1:])
