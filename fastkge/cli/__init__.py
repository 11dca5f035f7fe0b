"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import logging
import sys

import typer

from fastkge.cli import data_commands, run_commands, train_command
from fastkge.cli.display import StandardErrorHandler, say
from fastkge.errors import UserError

app = typer.Typer(
    help="Train, evaluate and deploy knowledge graph embeddings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train_command.train)
app.command("eval")(run_commands.evaluate)
app.command("predict")(run_commands.predict)
app.command("embeddings")(run_commands.embeddings)
app.command("export")(run_commands.export)
app.command("inspect")(data_commands.inspect)


def main() -> None:
    # Importing torch and Numba makes many lasting objects. Searching them for garbage, as they are
    # made and again at exit, would be a fifth of a short command.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a locale's encoding may not hold every label
    for package in ("fastkge", "fastkge_kernels"):
        logging.getLogger(package).handlers = [StandardErrorHandler(logging.WARNING)]
    try:
        app(prog_name="fastkge")
    except UserError as error:
        say(f"error: {error}", "red")
        sys.exit(2)
