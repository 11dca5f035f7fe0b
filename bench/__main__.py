"""Run the benchmarks and write a results file. Other arguments go to pytest.

With a selection, such as `-k test_steps` or `--targets-only`, the new rows are merged into the existing file.
`--eager-only` leaves out torch.compile, and `--tiny` runs one tiny row of each suite.
"""

import argparse
import re
import sys
from pathlib import Path

import pytest

from bench import results_file
from bench.recorder import Recorder, describe_machine


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, help="default: bench/results/<processor or card>.json")
    parser.add_argument("--targets-only", action="store_true", help="the main targets, most telling first")
    options, others = parser.parse_known_args()
    machine = describe_machine()
    name = "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)", "", machine["name"].lower())))
    path = options.out or results_file.FOLDER / f"{name}.json"
    rows = {}
    if "--tiny" in others and not options.out:
        parser.error("--tiny measures nothing worth keeping: give --out")
    if (others or options.targets_only) and path.exists():
        earlier = results_file.read(path)
        if earlier.machine != machine:
            parser.error(f"{path} has other hardware, threads or versions: run everything, or give --out")
        rows = earlier.rows
    return pytest.main(
        [
            str(Path(__file__).parent / "suites"),
            *(
                "--tb=short",
                "--disable-warnings",
                "--benchmark-columns=median,iqr,rounds",
                "--benchmark-name=short",
            ),
            "--continue-on-collection-errors",
            *(["--targets-only", "--verbose"] if options.targets_only else []),
            *others,
        ],
        plugins=[Recorder(path, machine, rows)],
    )


if __name__ == "__main__":
    sys.exit(main())
