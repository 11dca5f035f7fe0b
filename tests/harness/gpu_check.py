"""`make gpu-check`: numbers, training and timings on a GPU, in under eight minutes, into one results file.

Each check is a process of its own, since a faulty kernel ruins its process's CUDA context. This module
imports only the standard library, because it may have to install the others from `wheels/` first.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECKS = [sys.executable, "-m", "tests.harness.gpu_checks"]
# The second at which each stage must end. What a stage leaves unused goes to the next.
DEADLINES = {"first": 270, "timings": 420, "corners": 465}


class Session:
    def __init__(self, out, scratch, dry_run):
        self.out, self.scratch, self.started = out, scratch, time.monotonic()
        self.stretch = 100 if dry_run else 1
        self.results = {"checks": {}}
        paths = [ROOT, ROOT / "kernels", ROOT / "export", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [*paths, scratch / "wheels"]))
        }
        self.environment.pop("TRITON_INTERPRET", None)

    def run(self, command, stage, **environment):
        """The outcome of a command whose last line of output is JSON, or is ignored."""
        started = time.monotonic()
        left = self.started + self.stretch * DEADLINES[stage] - started
        if left < 3:
            return {"status": "not run"}
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "start_new_session": True,
        }
        with subprocess.Popen(command, cwd=ROOT, env=self.environment | environment, **options) as process:
            try:
                out, err = process.communicate(timeout=left)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return {"status": "out of time"}
        outcome = {"status": "failed" if process.returncode else "passed"}
        outcome["seconds"] = round(time.monotonic() - started, 1)
        if process.returncode:
            return outcome | {"output": (out + err)[-3000:]}
        return outcome | (json.loads(out.splitlines()[-1]) if command[:3] == CHECKS else {})

    def record(self, name, outcome):
        self.results["checks"][name] = outcome
        self.out.write_text(json.dumps(self.results, indent=1) + "\n")
        figures = {key: value for key, value in outcome.items() if key not in ("status", "output")}
        print(f"{outcome['status']:<12} {name}  {figures or ''}", flush=True)
        if "output" in outcome:
            print(outcome["output"][-600:])

    def run_side_by_side(self, names, stage, workers):
        with ThreadPoolExecutor(workers) as pool:
            jobs = {
                pool.submit(self.run, [*CHECKS, name], stage, OMP_NUM_THREADS="1"): name for name in names
            }
            for job in as_completed(jobs):
                self.record(jobs[job], job.result())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--match", default="", help="only checks whose name holds this")
    parser.add_argument("--dry-run", action="store_true", help="try this script on the CPU's torch backend")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(options.out, Path(scratch), options.dry_run)
        if wheels := [str(wheel) for wheel in ROOT.glob("wheels/*.whl")]:
            install = ["-m", "pip", "install", "--no-index", "--no-deps", "--target", f"{scratch}/wheels"]
            session.record("install wheels/", session.run([sys.executable, *install, *wheels], "first"))
        plan = session.run([*CHECKS, "plan"], "first")
        if "machine" not in plan or not (plan["machine"]["card"] or options.dry_run):
            sys.exit(plan.get("output", "gpu-check needs a CUDA device, and torch finds none"))
        session.results = plan["machine"] | session.results
        print(plan["machine"])

        first, corners = (
            [name for name in plan[stage] if options.match in name] for stage in ("first", "corners")
        )
        session.run_side_by_side(first, "first", plan["workers"])
        if options.match in "timings":
            timings = Path(scratch) / "timings.json"
            # A run that is cut short should have a ratio for every target, and compiling is what takes time.
            for name, flags in (("timings, eager", ["--eager-only"]), ("timings", [])):
                command = [sys.executable, "-m", "bench", "--targets-only", *flags, "--out", timings]
                outcome = session.run(command, "timings")
                session.results["timings"] = json.loads(timings.read_bytes()) if timings.exists() else None
                session.record(name, outcome)
        session.run_side_by_side(corners, "corners", plan["workers"])
    statuses = [outcome["status"] for outcome in session.results["checks"].values()]
    print(
        ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)),
        "in",
        options.out,
    )
    return any(status != "passed" for status in statuses)


if __name__ == "__main__":
    sys.exit(main())
