"""The files of a run, and who may write them. docs/runs.md describes the format."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import filelock
from torch import Tensor

from fastkge.atomic import PARTIAL
from fastkge.data import GRAPH_FILES, Graph, graph_from_files, graph_to_files
from fastkge.errors import UserError
from fastkge.runs import sealed
from fastkge.runs.progress import Checkpoint, Progress
from fastkge.settings import Settings, parse_settings

FORMAT = 1

MANIFEST = "run.json"
METRICS = "metrics.json"
WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
CURVES = "curves.png"
_LOCK = ".lock"
# In the order of removal: whatever a kill leaves is still known as a run, and mixes no two runs.
_FILES = (CURVES, METRICS, WEIGHTS, CHECKPOINT, *GRAPH_FILES, MANIFEST)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def require_vacant(self, overwrite: bool) -> None:
        """Refuse a folder in which a new run would replace trained weights, or files that are not ours."""
        if not self.has(MANIFEST):
            if foreign := [name for name in _FILES if self.has(name)]:
                raise UserError(f"{self.path} is not a run but holds {foreign[0]}: choose another --out")
        elif not (self.has(CHECKPOINT) or self.has(WEIGHTS)):
            self._manifest()  # raises if someone else's file has the same name
        elif not overwrite:
            resume = "continue it with --resume" if self.has(CHECKPOINT) else "it has no checkpoint to resume"
            raise UserError(
                f"{self.path} already holds a run: {resume}; "
                "or replace it with --overwrite, or choose another --out"
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder's lock, which the system releases however the process ends."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"another process is writing {self.path}") from None
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}") from error
        try:
            for name in _FILES:
                for leftover in self.path.glob(PARTIAL.format(name=name, process="*")):
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def start(self, settings: Settings, graph: Graph) -> None:
        """Replace whatever run is here by one that has not trained yet."""
        files = graph_to_files(graph)
        for name in _FILES:
            (self.path / name).unlink(missing_ok=True)
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        manifest = {"format": FORMAT, "settings": settings.model_dump(mode="json"), "graph": checksums}
        sealed.write_record(self.path / MANIFEST, manifest)
        for name, content in files.items():
            sealed.write_bytes(self.path / name, content)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The checkpoint holds all that resuming needs, so a kill between these writes loses nothing."""
        progress = checkpoint.progress
        best = {} if progress.best_step == progress.steps else checkpoint.best
        tensors = checkpoint.state | {f"best.{name}": tensor for name, tensor in best.items()}
        sealed.write_tensors(self.path / CHECKPOINT, tensors, asdict(progress))
        self.save_weights(checkpoint.best or _under("model.", checkpoint.state))
        self.save_metrics(progress, {})

    def save_weights(self, weights: Mapping[str, Tensor]) -> None:
        sealed.write_tensors(self.path / WEIGHTS, weights, {})

    def save_metrics(self, progress: Progress, result: Mapping[str, object]) -> None:
        sealed.write_record(self.path / METRICS, {"history": progress.history, "result": dict(result)})

    def settings(self) -> Settings:
        return parse_settings(self._manifest()["settings"])

    def graph(self) -> Graph:
        checksums = self._manifest()["graph"]
        return graph_from_files(
            {name: sealed.read_bytes(self.path / name, checksums[name]) for name in GRAPH_FILES}
        )

    def weights(self) -> dict[str, Tensor]:
        if self.has(WEIGHTS):
            return sealed.read_tensors(self.path / WEIGHTS)[0]
        if not self.has(CHECKPOINT):
            raise UserError(f"{self.path} has no {WEIGHTS}: its training has not saved anything yet")
        checkpoint = self.checkpoint()
        return checkpoint.best or _under("model.", checkpoint.state)

    def checkpoint(self) -> Checkpoint:
        tensors, record = sealed.read_tensors(self.path / CHECKPOINT)
        progress = Progress(**record)
        best = _under("model." if progress.best_step == progress.steps else "best.", tensors)
        return Checkpoint(progress, {k: v for k, v in tensors.items() if not k.startswith("best.")}, best)

    def metrics(self) -> sealed.Record:
        return sealed.read_record(self.path / METRICS) if self.has(METRICS) else {"history": [], "result": {}}

    def _manifest(self) -> sealed.Record:
        if not self.has(MANIFEST):
            raise UserError(f"{self.path} is not a run folder: it has no {MANIFEST}")
        manifest = sealed.read_record(self.path / MANIFEST)
        if manifest["format"] > FORMAT:
            raise UserError(f"{self.path} has format {manifest['format']}, which needs a newer fastkge")
        return manifest


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
