"""Render results files as the table and the plot of docs/speed.md, or print all their rows."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from bench import results_file
from bench.markdown import replace_results, table
from bench.results_file import Results, Row
from bench.targets import EVERY_OTHER_ROW, MAIN, OTHERS, Goal, Target, is_main, judge

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
NOT_MEASURED = "not measured"


def render(files: Sequence[Results]) -> str:
    return "\n\n".join(
        part for file in files for part in (_setup(file), _headlines(file), _other_rows(file)) if part
    )


def _goals(target: Target, file: Results) -> tuple[Goal, ...]:
    return target.cpu if file.machine["device"] == "cpu" else target.gpu


def _headlines(file: Results) -> str:
    targets = [target for target in MAIN + OTHERS if _goals(target, file)]
    ours = [file.contenders(target.subject, target.work).get("fastkge", {}) for target in targets]
    return table(
        {
            "Work": [target.title for target in targets],
            "Target": [", ".join(goal.text for goal in _goals(target, file)) for target in targets],
            "Measured": [
                "; ".join(_verdict(goal, each, file) for goal in _goals(each, file)) for each in targets
            ],
            "Roofline": [
                f"{row['roofline']:.0%}" if "roofline" in row and target in MAIN else ""
                for target, row in zip(targets, ours, strict=True)
            ],
        }
    )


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
    return text if outcome.met else f"{text} **missed**"


def _eager_mark(contenders: dict[str, Row]) -> str:
    compiled = any(name.endswith("compiled") and "seconds" in row for name, row in contenders.items())
    return "" if compiled else " †"


def _works(file: Results) -> list[tuple[str, str]]:
    return list(dict.fromkeys((key.split()[0], key.split()[1]) for key in file.rows))


def _other_rows(file: Results) -> str:
    """One sentence for all the work that has a baseline and no target of its own."""
    outcomes = {
        work: judge(EVERY_OTHER_ROW, file.contenders(*work)) for work in _works(file) if not is_main(*work)
    }
    ratios = {
        " ".join(work): each.theirs / each.ours for work, each in outcomes.items() if each and each.theirs
    }
    if not ratios:
        return ""
    missed = [f"`{work}` ({ratio:.2f}×)" for work, ratio in ratios.items() if ratio < EVERY_OTHER_ROW.bound]
    verdict = f"**Missed** by {', '.join(missed)}." if missed else "All meet it."
    return (
        f"The other {len(ratios)} rows run at {min(ratios.values()):.2f}× to {max(ratios.values()):.2f}× "
        f"the eager baseline. Their target is {EVERY_OTHER_ROW.text}. {verdict}"
    )


def _setup(file: Results) -> str:
    machine = file.machine
    versions = [
        f"{name} {each}" for name, each in machine["versions"].items() if name in ("torch", "triton", "numba")
    ]
    rates = [
        f"{rate / 1e9:,.0f} GFLOP/s in {name[:-6]}" for name, rate in file.peaks.items() if "flops" in name
    ]
    commits = sorted({row["commit"] for row in file.rows.values() if "commit" in row})
    card = "" if machine["device"] == "cpu" else f"{machine['name']}; "
    return (
        f"{card}{machine['cpu']}, {machine['threads']} threads; {machine['precision']} products; "
        f"{', '.join(versions)}; commit {', '.join(commits)}.\n"
        f"Peak rates: {', '.join(rates)}, {file.peaks['bandwidth'] / 1e9:,.0f} GB/s."
    )


def details(file: Results) -> str:
    """Every row: its time and peak memory, and how many times the product's time that is."""
    lines = []
    for subject, work in _works(file):
        contenders = file.contenders(subject, work)
        ours = contenders.get("fastkge", {}).get("seconds")
        lines.append(f"{subject} {work}")
        for name, row in contenders.items():
            cells = [
                f"{outcome}: {row[outcome]}"
                for outcome in ("skipped", "failed", "launches")
                if outcome in row
            ]
            cells += (
                [_time(row["seconds"]), f"{row['seconds'] / ours:.2f}×"] if ours and "seconds" in row else []
            )
            cells += [_size(row["peak_bytes"])] if "peak_bytes" in row else []
            lines.append(f"    {name:<24}" + "".join(f" {cell:>10}" for cell in cells))
    return "\n".join(lines)


def _time(seconds: float, /) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _size(size: float, /) -> str:
    return f"{size / 1e6:.0f} MB" if size < 1e9 else f"{size / 1e9:.2f} GB"


def _count(count: float, /) -> str:
    return f"{count:.0f}"


def plot(files: Sequence[Results], path: Path) -> None:
    """A panel for each machine: the speed over the baseline's for each main target, with the goal marked."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5 * len(files)), layout="constrained")
    for index, file in enumerate(files):
        axes = figure.add_subplot(len(files), 1, index + 1)
        for target in MAIN:
            contenders = file.contenders(target.subject, target.work)
            for goal in (goal for goal in _goals(target, file) if "baseline" in goal.rivals):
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
    parser.add_argument("--print", action="store_true", help="print every row, and write nothing")
    options = parser.parse_args(arguments)
    files = [results_file.read(path) for path in options.files or results_file.stored()]
    if not files:
        parser.error("there are no results: run python -m bench")
    if options.print:
        print(*(f"{_setup(file)}\n{details(file)}" for file in files), sep="\n\n")
        return
    replace_results(options.page, render(files))
    plot(files, options.page.with_suffix(".png"))


if __name__ == "__main__":
    main()
