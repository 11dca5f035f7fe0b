"""What fastkge aims for, and whether a results file meets it."""

from typing import NamedTuple

from bench.results_file import Row


class Goal(NamedTuple):
    """`field` is at most `bound`; or, with rivals, the best of them needs `bound` times as much."""

    text: str
    bound: float
    rivals: tuple[str, ...] = ()  # the starts of contenders' names
    field: str = "seconds"
    ours: str = "fastkge"


class Target(NamedTuple):
    title: str
    subject: str
    work: str
    cpu: tuple[Goal, ...]
    gpu: tuple[Goal, ...] = ()


def _baseline(ratio: float) -> Goal:
    return Goal(f"{ratio}×", ratio, ("baseline",))


def _memory(text: str, ratio: float) -> tuple[Goal]:
    return (Goal(f"{text} of the reference's", ratio, ("reference",), "working_bytes"),)


_SAMPLING = ("per-query", "shared")
_TWICE = (_baseline(2),)
_LATENCY = (*_TWICE, Goal("10× eager", 10, ("ungraphed", "reference")), Goal("at most 0.4 ms", 4e-4))
_CLASSIC = ("DistMult", "ComplEx", "TransE", "TransH")
_LIGHT = {
    "sdformer-fb15k-237": "light-sdformer",
    "sdformer-wn18rr": "light-wordnet-sdformer",
    "ln-sdformer-fb15k-237": "light-lifted-sdformer",
}

EVERY_OTHER_ROW = _baseline(1.25)

MAIN = [
    *(
        Target(f"SDFormer step, batch {batch:,}, {mode}", "steps", f"sdformer-{batch}-{mode}", _TWICE, gpu)
        for batch, gpu in ((128, _LATENCY), (2048, _TWICE))
        for mode in _SAMPLING
    ),
    Target("Lifted SDFormer step", "steps", "lifted-sdformer", _TWICE, _TWICE),
    *(Target(f"Step of preset {preset}", "steps", work, _TWICE) for preset, work in _LIGHT.items()),
    *(
        Target(f"Lifted {name} step", "steps", f"lifted-{name.lower()}", (_baseline(2.5),), _TWICE)
        for name in _CLASSIC
    ),
    *(Target(f"{name} step", "steps", name.lower(), (_baseline(1.8),)) for name in _CLASSIC),
    Target("TransE step, L1", "steps", "transe-l1", (_baseline(5),)),
    Target("TransE ranking, L1", "evaluation", "transe-l1-1000-queries", (_baseline(5),)),
    Target(
        "Filtered test of a trained DistMult",
        "evaluation",
        "trained-distmult-whole-test",
        (_baseline(4),),
        (_baseline(3), Goal("at most 20 ms", 0.02)),
    ),
    Target(
        "ComplEx epoch, against PyTorch-BigGraph",
        "epochs",
        "complex-whole-graph",
        (Goal("3×", 3, ("biggraph",)),),
    ),
    *(
        Target(
            f"Memory of `score_loss`, {mode}", "memory", mode, _memory("a quarter", 4), _memory("a tenth", 10)
        )
        for mode in ("per-query", "all-entity")
    ),
    *(
        Target(
            f"Launches in an SDFormer step, {mode}",
            "launches",
            mode,
            (Goal("at most 60", 60, field="launches"),),
        )
        for mode in _SAMPLING
    ),
]
"""Training and evaluation on FB15k-237: the rows of `--targets-only`."""

OTHERS = [
    *(
        Target(
            f"Predictor's top 10, {title}, batch {batch}",
            "prediction",
            f"{model}-{batch}",
            (Goal(text, ratio, ("reference",), ours="predictor"),),
        )
        for title, model in (("SDFormer", "sdformer"), ("DistMult", "distmult"))
        for batch, text, ratio in ((1, "2× the reference", 2), (256, "as fast as the reference", 1))
    ),
    Target(
        "Ranking 1,000 queries against 5 million lifted entities",
        "scale",
        "rank-5-million-entities",
        (Goal("under 2 GB", 2e9, field="peak_bytes"),),
    ),
    Target(
        "Loading 20 million triples",
        "scale",
        "load-20-million-triples",
        (Goal("under 30 s", 30), Goal("under 4 GB", 4e9, field="peak_bytes")),
    ),
    Target("`fastkge --help`", "commands", "help", (Goal("under 0.5 s", 0.5),)),
]


def is_main(subject: str, work: str, device: str = "cpu") -> bool:
    return any(
        (each.subject, each.work) == (subject, work) and (device == "cpu" or each.gpu) for each in MAIN
    )


def has_own_target(subject: str, work: str) -> bool:
    return any((target.subject, target.work) == (subject, work) for target in MAIN + OTHERS)


def best(contenders: dict[str, Row], starts: tuple[str, ...], field: str = "seconds") -> str | None:
    """The measured contender with the least `field`, among those whose names start so."""
    names = [name for name, row in contenders.items() if name.startswith(starts) and field in row]
    return min(names, key=lambda name: contenders[name][field], default=None)


class Outcome(NamedTuple):
    ours: float
    theirs: float | None
    met: bool


def judge(goal: Goal, contenders: dict[str, Row]) -> Outcome | None:
    """None where something that the goal needs was not measured."""
    ours = contenders.get(goal.ours, {}).get(goal.field)
    if ours is None:
        return None
    if not goal.rivals:
        return Outcome(ours, None, ours <= goal.bound)
    if rival := best(contenders, goal.rivals, goal.field):
        theirs = contenders[rival][goal.field]
        return Outcome(ours, theirs, theirs >= goal.bound * ours)
    return None
