"""The runs of docs/accuracy.md, with the filtered test MRR that the paper reports and that we aim for."""

from typing import Any, NamedTuple

from fastkge.data.downloads import DOWNLOADS

_FLAGS = ("preset", "model", "lift", "dim", "epochs", "lr")


class Row(NamedTuple):
    graph: str
    arguments: dict[str, Any]  # of `fastkge.train`
    paper: float | None = None
    target: float | None = None

    @property
    def downloadable(self) -> bool:
        return self.graph in DOWNLOADS

    @property
    def command_line(self) -> str:
        """What follows `fastkge train`."""
        options = (
            f"--{name} {value}" if name in _FLAGS else f"--set {name}={str(value).lower()}"
            for name, value in self.arguments.items()
        )
        return " ".join([self.graph if self.downloadable else f"{self.graph.upper()}/", *options])


def _lifted(model: str, **others: Any) -> dict[str, Any]:
    return {"model": model, "lift": 16, **others}


FB, WN = "fb15k-237", "wn18rr"
ROWS = {
    "sdformer-fb15k-237": Row(FB, {"preset": "sdformer-fb15k-237"}, 0.356, 0.33),
    "sdformer-wn18rr": Row(WN, {"preset": "sdformer-wn18rr"}, 0.458, 0.42),
    "sdformer-wn18": Row("wn18", {"preset": "sdformer-wn18"}, 0.948, 0.94),
    "sdformer-umls": Row("umls", {}, None, 0.80),
    "ln-sdformer-fb15k-237": Row(FB, {"preset": "ln-sdformer-fb15k-237"}),
    "complex-fb15k-237": Row(FB, {"model": "complex"}, 0.259, 0.34),
    "complex-wn18rr": Row(WN, {"model": "complex"}, 0.409, 0.46),
    "ln-transe-fb15k-237": Row(FB, _lifted("transe", epochs=24), 0.205, 0.31),
    "ln-transh-fb15k-237": Row(FB, _lifted("transh", epochs=20), 0.235, 0.31),
    "ln-distmult-fb15k-237": Row(FB, _lifted("distmult", epochs=18), 0.245, 0.31),
    "ln-complex-fb15k-237": Row(FB, {"preset": "ln-complex-fb15k-237"}, 0.266, 0.31),
    "ln-transe-wn18rr": Row(WN, _lifted("transe", dim=128), 0.164, 0.164),
    "ln-transh-wn18rr": Row(WN, _lifted("transh", dim=128), 0.174, 0.174),
    "ln-distmult-wn18rr": Row(WN, _lifted("distmult"), 0.246, 0.246),
    "ln-complex-wn18rr": Row(WN, _lifted("complex"), 0.332, 0.38),
    "ln-transe-umls": Row("umls", {"preset": "ln-transe-umls"}, 0.782, 0.782),
    "ln-transh-umls": Row("umls", {"preset": "ln-transh-umls"}, 0.848, 0.848),
    "ln-distmult-umls": Row("umls", _lifted("distmult"), 0.710, 0.710),
    "ln-complex-umls": Row("umls", _lifted("complex"), 0.806, 0.806),
    # Plain tables with as many parameters as the lifted ones, and the same epochs.
    "narrow-transe-fb15k-237": Row(FB, {"model": "transe", "dim": 32, "epochs": 24}),
    "narrow-distmult-fb15k-237": Row(FB, {"model": "distmult", "dim": 32, "epochs": 18, "n3": 0.02}),
    "narrow-complex-fb15k-237": Row(FB, {"model": "complex", "dim": 20, "epochs": 20, "n3": 0.02}),
    "narrow-complex-wn18rr": Row(WN, {"model": "complex", "dim": 16, "lr": 0.04, "n3": 0.05}),
    "default-ln-distmult-fb15k-237": Row(FB, _lifted("distmult"), 0.245, 0.245),
    "by-rows-ln-distmult-fb15k-237": Row(FB, _lifted("distmult", row_updates=True)),
    # The papers' own recipes take a GPU.
    "paper-sdformer-fb15k-237": Row(FB, {"preset": "sdformer-paper-fb15k-237"}, 0.356, 0.356),
    "paper-sdformer-wn18rr": Row(WN, {"preset": "sdformer-paper-wn18rr"}, 0.458, 0.458),
    "paper-sdformer-wn18": Row("wn18", {"preset": "sdformer-paper-wn18"}, 0.948, 0.94),
    "paper-ln-complex-fb15k-237": Row(FB, {"preset": "ln-complex-paper"}, 0.266, 0.266),
    "paper-ln-complex-wn18rr": Row(WN, {"preset": "ln-complex-paper"}, 0.332, 0.332),
}
