"""Render results files as the tables of docs/speed.md, and as docs/speed.png."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from bench import results_file
from bench.markdown import replace_results, table
from bench.results_file import Results, Row
from bench.targets import MAIN, OTHERS, Goal, Target, best, judge

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
NOT_MEASURED = "not measured"
SUBJECTS = {
    "steps": "Training steps",
    "table_size": "Lifted DistMult steps with row-wise updates, by the size of the table",
    "epochs": "Epochs",
    "evaluation": "Filtered evaluation",
    "prediction": "Top 10, by batch size (the baseline and Predictor keep a lifted table widened)",
    "operations": 'Operations ("both" is forward and backward)',
    "memory": "score_loss at batch 2,048",
    "scale": "Large graphs, start-up included",
    "commands": "Command line, start-up included",
}
_RIVALS = {
    "baseline": "Baseline",
    "reference": "Reference",
    "fastkge-ungraphed": "fastkge, no graph",
    "ungraphed": "Eager, no graph",
    "dense-adam": "fastkge, dense Adam",
    "predictor": "Predictor",
    "pykeen": "PyKEEN",
}
_LEGEND = (
    "Times are medians. The baseline is its fastest variant; † means that only eager variants were timed. "
    "Memory, in brackets, is the peak above what was in use before the call, or a process's whole peak. "
    "The first call includes compilation, from whatever cache was there. Roofline is the least time that the "
    "measured peak rates allow, as a share of fastkge's time."
)


def render(files: Sequence[Results]) -> str:
    parts = ["### Targets", _targets(MAIN, files, gpu=True), _targets(OTHERS, files, gpu=False), _LEGEND]
    for each in files:
        parts += [f"### {each.machine['name']}", _setup(each)]
        for subject, title in SUBJECTS.items():
            if body := _subject(each, subject):
                parts.append(f"<details><summary>{title}</summary>\n\n{body}\n\n</details>")
    return "\n\n".join(parts)


def _targets(targets: Sequence[Target], files: Sequence[Results], gpu: bool) -> str:
    columns = {"Work": [target.title for target in targets]}
    for device, heading in {"cpu": "Without a GPU", **({"cuda": "On an H100"} if gpu else {})}.items():
        goals = [target.cpu if device == "cpu" else target.gpu for target in targets]
        columns[heading] = [", ".join(goal.text for goal in each) for each in goals]
        absent = Results({"name": "GPU" if device == "cuda" else "CPU"}, {}, {})
        for file in [each for each in files if each.machine["device"] == device] or [absent]:
            columns[f"Measured: {file.machine['name']}"] = [
                "; ".join(dict.fromkeys(_verdict(goal, target, file) for goal in each))
                for target, each in zip(targets, goals, strict=True)
            ]
    return table(columns)


def _verdict(goal: Goal, target: Target, file: Results) -> str:
    contenders = file.contenders(target.subject, target.work)
    if (outcome := judge(goal, contenders)) is None:
        return "**failed**" if "failed" in contenders.get(goal.ours, {}) else NOT_MEASURED
    show = {"seconds": _time, "launches": _count}.get(goal.field, _size)
    text = show(outcome.ours)
    if outcome.theirs is not None:
        mark = _eager_mark(contenders) if "baseline" in goal.rivals else ""
        ratio = f"{outcome.theirs / outcome.ours:.2f}× " if outcome.ours else ""
        text = f"{ratio}({text} against {show(outcome.theirs)}{mark})"
    return f"{text}: {'met' if outcome.met else '**missed**'}"


def _eager_mark(contenders: dict[str, Row]) -> str:
    return (
        ""
        if any(name.endswith("compiled") and "seconds" in row for name, row in contenders.items())
        else " †"
    )


def _setup(file: Results) -> str:
    machine = file.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    rates = [
        f"{rate / 1e9:,.0f} GFLOP/s in {name[:4]}" for name, rate in file.peaks.items() if "flops" in name
    ]
    commits, graphs = ({row[key] for row in file.rows.values() if key in row} for key in ("commit", "graph"))
    return (
        f"{machine['cpu']}; threads: {machine['threads']}; {versions}; commit {', '.join(sorted(commits))}. "
        f"Peak rates: {', '.join(rates)}, {file.peaks['bandwidth'] / 1e9:,.0f} GB/s. "
        f"Graphs: {'; '.join(sorted(graphs)) or 'none'}."
    )


def _subject(file: Results, subject: str) -> str:
    works = dict.fromkeys(key.split()[1] for key in file.rows if key.split()[0] == subject)
    lines = [_line(work, file.contenders(subject, work)) for work in works]
    headings = [
        "Work",
        "fastkge",
        *_RIVALS.values(),
        "Over the baseline",
        "Roofline",
        "First call",
        "Baseline's first",
    ]
    columns = {heading: [line.get(heading, "") for line in lines] for heading in headings}
    gaps = {
        f"- `{key.split(maxsplit=1)[1]}` {outcome}: {row[outcome]}"
        for key, row in file.rows.items()
        for outcome in ("skipped", "failed")
        if outcome in row and key.split()[0] == subject
    }
    body = table({heading: cells for heading, cells in columns.items() if any(cells)}) if lines else ""
    return "\n".join([body, "", *sorted(gaps)]).strip()


def _line(work: str, contenders: dict[str, Row]) -> dict[str, str]:
    ours = contenders.get("fastkge", {})
    line = {"Work": work, "fastkge": _cell(ours)}
    for start, heading in _RIVALS.items():
        line[heading] = _cell(contenders.get(best(contenders, (start,)) or start, {}))
    if "roofline" in ours:
        line["Roofline"] = f"{ours['roofline']:.0%}"
    if "first_seconds" in ours:
        line["First call"] = _time(ours["first_seconds"])
    if name := best(contenders, ("baseline",)):
        theirs = contenders[name]
        line["Baseline"] += " " + name.removeprefix("baseline-").replace("-", " ") + _eager_mark(contenders)
        line["Baseline's first"] = _time(theirs["first_seconds"])
        if "seconds" in ours:
            line["Over the baseline"] = f"{theirs['seconds'] / ours['seconds']:.2f}×"
    return line


def _cell(row: Row) -> str:
    if "seconds" not in row:
        return next((outcome for outcome in ("skipped", "failed") if outcome in row), "")
    return _time(row["seconds"]) + (f" ({_size(row['peak_bytes'])})" if "peak_bytes" in row else "")


def _time(seconds: float, /) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _size(size: float, /) -> str:
    return f"{size / 1e6:.0f} MB" if size < 1e9 else f"{size / 1e9:.2f} GB"


def _count(count: float, /) -> str:
    return f"{count:.0f}"


def plot(files: Sequence[Results], path: Path) -> None:
    """A panel for each machine: the speed over the baseline's for each main target, with the goal marked."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2 * len(files)), layout="constrained")
    for index, file in enumerate(files):
        axes = figure.add_subplot(len(files), 1, index + 1)
        for target in MAIN:
            goals = target.cpu if file.machine["device"] == "cpu" else target.gpu
            contenders = file.contenders(target.subject, target.work)
            for goal in (goal for goal in goals if "baseline" in goal.rivals):
                if (outcome := judge(goal, contenders)) and outcome.theirs:
                    title, ratio = target.title + _eager_mark(contenders), outcome.theirs / outcome.ours
                    axes.barh(title, ratio, color="#7fb3d5" if outcome.met else "#f0b27a")
                    axes.plot(goal.bound, title, "k|", markersize=18)
                    axes.annotate(f" {ratio:.2f}×", (0, title), va="center")
        axes.axvline(1, color="grey", linestyle=":")
        axes.invert_yaxis()
        axes.set(title=file.machine["name"], xlabel="speed over the PyTorch baseline (| marks the target)")
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: those in bench/results")
    parser.add_argument("--page", type=Path, default=PAGE, help="the plot goes beside it, as a .png")
    parser.add_argument("--print", action="store_true", help="print the tables, and write nothing")
    options = parser.parse_args(arguments)
    files = [results_file.read(path) for path in options.files or results_file.stored()]
    if not files:
        parser.error("there are no results: run python -m bench")
    if options.print:
        print(render(files))
        return
    replace_results(options.page, render(files))
    plot(files, options.page.with_suffix(".png"))


if __name__ == "__main__":
    main()
