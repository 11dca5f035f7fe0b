"""Training curves as a picture. Needs the `plot` extra."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastkge.runs.progress import EpochMetrics

_PANELS = {"training loss": ["loss"], "validation": ["valid_mrr", "valid_hits@1", "valid_hits@10"]}


def curves_png(history: list[EpochMetrics]) -> bytes:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for name in names:
            points = [(row["epoch"], row[name]) for row in history if name in row]
            axes.plot(*zip(*points, strict=True), marker=".", label=name.removeprefix("valid_"))
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(axes.lines) > 1:
            axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
