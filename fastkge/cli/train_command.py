"""`fastkge train`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fastkge.cli import options
from fastkge.cli.display import console, print_record, say
from fastkge.errors import UserError


def train(
    out: Annotated[Path, Option(help="The run folder to write.")],
    data: Annotated[str | None, Argument(help=f"{options.DATA_HELP}  [default: family]")] = None,
    model: Annotated[
        str | None, Option(help="sdformer (default), transe, transh, distmult or complex.")
    ] = None,
    lift: Annotated[
        int | None, Option(help="Store this many numbers an entity, and lift them to --dim.")
    ] = None,
    dim: Annotated[int | None, Option(help="The width of the embeddings.")] = None,
    preset: Annotated[str | None, Option(help="A named recipe or a .toml file. Flags override it.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; may be repeated.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the train triples, at most.")] = None,
    max_steps: Annotated[int | None, Option(help="Steps, at most.")] = None,
    time_limit: Annotated[float | None, Option(help="Seconds of training, at most.")] = None,
    batch_size: Annotated[int | None, Option(help="Queries a step.")] = None,
    negatives: Annotated[int | None, Option(help="Entities sampled as wrong answers.")] = None,
    candidates: Annotated[str | None, Option(help="shared, per-query or all.")] = None,
    loss: Annotated[str | None, Option(help="sigmoid or softmax.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    schedule: Annotated[str | None, Option(help="constant, or decay after a warm-up.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights, batches, negatives and dropout.")] = None,
    device: options.Device = None,
    backend: options.Backend = None,
    precision: Annotated[str | None, Option(help="auto, fp32, bf16 or int16.")] = None,
    no_eval: Annotated[bool, Option("--no-eval", help="Do not evaluate on the test split.")] = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue from the folder's checkpoint, if any.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the folder.")] = False,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    header: options.Header = None,
    split: options.Split = None,
    split_seed: options.SplitSeed = None,
    as_json: options.Json = False,
) -> None:
    """Train a model, save it, and print its test metrics."""
    from fastkge.data import load_graph
    from fastkge.presets import load_preset

    flags = options.given(model=model, lift=lift, dim=dim, epochs=epochs, max_steps=max_steps, seed=seed)
    flags |= options.given(
        time_limit=time_limit, batch_size=batch_size, negatives=negatives, lr=lr, loss=loss
    )
    flags |= options.given(candidates=candidates, schedule=schedule, precision=precision)
    flags |= options.given(device=device, backend=backend)
    settings = (load_preset(preset) if preset else {}) | dict(map(_assignment, assignments or [])) | flags
    reading = options.given(columns=columns, encoding=encoding, delimiter=delimiter, header=header)
    reading |= options.given(split=options.parse_split(split), seed=split_seed)
    if reading and data is None:
        raise UserError("the options for reading and splitting a graph need DATA")
    options.interpret_on_cpu(settings.get("backend"), settings.get("device"))

    from fastkge.settings import require_known_names
    from fastkge.team import Team
    from fastkge.training import api
    from fastkge.training.signals import Interrupted

    require_known_names(settings)
    graph = None if data is None else partial(load_graph, data, **reading)
    try:
        with _progress_bar(Team.launched().leads) as callbacks:
            run = api.train(
                graph,
                out=out,
                resume=resume,
                overwrite=overwrite,
                evaluate=not no_eval,
                **callbacks,
                **settings,
            )
    except Interrupted as interruption:
        say(str(interruption))
        raise Exit(128 + interruption.signal_number) from None
    if Team.launched().leads:
        print_record(run.result, as_json)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, not {text!r}")
    try:
        return name.replace("-", "_"), None if value.lower() == "none" else json.loads(value)
    except ValueError:
        return name.replace("-", "_"), value


@contextmanager
def _progress_bar(shown: bool) -> Iterator[dict[str, Any]]:
    """Yields `train`'s callbacks: a bar of steps on a terminal, and a line for each epoch everywhere."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    def on_epoch(metrics: dict[str, float]) -> None:
        valid = f"  valid MRR {metrics['valid_mrr']:.4f}" if "valid_mrr" in metrics else ""
        say(f"epoch {metrics['epoch']}  loss {metrics['loss']:.5f}{valid}  {metrics['train_seconds']:.1f} s")

    columns = "training", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    screen = console(True)
    with Progress(
        *columns,
        console=screen,
        transient=True,
        refresh_per_second=2,
        disable=not (shown and screen.is_terminal),
    ) as bar:
        task = bar.add_task("", total=None)
        yield {
            "on_epoch": on_epoch,
            "on_step": lambda done, total: bar.update(task, completed=done, total=total),
        }
