import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fastkge
from fastkge import cli
from tests.harness.graphs import ring_triples

EVAL_KEYS = {"mrr", "mr", "hits@1", "hits@3", "hits@10", "queries", "eval_seconds"}
TRAIN_KEYS = {"parameters", "backend", "steps", "loss", "grad_norm", "train_seconds"}
QUICK = ["--model", "complex", "--dim", "8", "--epochs", "2"]
ROOT = Path(__file__).parents[1]
MARKUP = "[bold red]x[/] :smile: \x1b[2J"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in a folder that holds ring.tsv; returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    triples = [*ring_triples(), (MARKUP, "plus1", "e0")]
    Path("ring.tsv").write_text("".join("\t".join(triple) + "\n" for triple in triples))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fastkge", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def spawn(*arguments, **extra):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(str(ROOT / folder) for folder in (".", "kernels", "export"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([sys.executable, *arguments], env=environment | extra, **pipes)


def test_json_is_one_value_with_the_documented_keys(command):
    status, out, err = command("train", "ring.tsv", "--out", "run", *QUICK, "--json")
    trained = json.loads(out)
    assert (status, trained.keys()) == (0, EVAL_KEYS | TRAIN_KEYS)
    assert "epoch 2" in err
    evaluated = json.loads(command("eval", "run", "--json")[1])
    assert (evaluated.keys(), evaluated["mrr"]) == (EVAL_KEYS, trained["mrr"])
    assert (
        json.loads(command("train", "--out", "run", "--resume", "--no-eval", "--json")[1]).keys()
        == TRAIN_KEYS
    )
    answers = json.loads(
        command("predict", "run", "--tail", "e3", "--relation", "plus1", "--top", "3", "--json")[1]
    )
    assert answers == fastkge.load_run("run").predict(tail="e3", relation="plus1", top=3)
    counts = json.loads(command("inspect", "ring.tsv", "--split", "0.9,0,0.1", "--json")[1])
    assert [counts[key] for key in ("entities", "relations", "valid")] == [25, 4, 0]
    assert counts["train"] + counts["test"] == 97


def test_flags_override_set_which_overrides_a_preset(command):
    changes = ["--set", "kernel_sizes=1x3,2x2", "--set", "layers=1", "--set", "dim=128", "--dim", "64"]
    command(
        "train", "ring.tsv", "--out", "run", "--preset", "sdformer-paper-wn18rr", "--max-steps", "1", *changes
    )
    settings = fastkge.load_run("run").settings
    assert (settings.tokens, settings.layers, settings.dim, settings.kernel_sizes) == (
        2,
        1,
        64,
        ((1, 3), (2, 2)),
    )


def test_tables_show_labels_as_text(command):
    command("train", "ring.tsv", "--out", "run", *QUICK)
    out = command("predict", "run", "--tail", "e0", "--relation", "plus1", "--top", "99", "--keep-known")[1]
    (row,) = [line for line in out.splitlines() if "bold" in line]
    assert row.startswith("[bold red]x[/] :smile: \\x1b[2J")
    assert row.endswith("yes")
    assert "plus5" in command("eval", "run", "--details")[1]
    Path("queries.csv").write_text("e1,plus1,?\nnobody,plus1,?\n")
    status, out, err = command("predict", "run", "--queries", "queries.csv")
    assert (status, len(out.splitlines())) == (0, 3)
    assert "1 of 2 rows" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nothing.tsv --out run", "nothing.tsv"),
        ("train ring.tsv --out run --set out=x", "no setting 'out'"),
        ("train ring.tsv --out run --set lr", "KEY=VALUE"),
        ("train ring.tsv --out run --candidates some", "'shared', 'per-query' or 'all'"),
        ("train ring.tsv --out ring.tsv/run --model transe", "cannot write"),
        ("train --out run --split 0.5,0.25,0.25", "DATA"),
        ("inspect ring.tsv --split most", "--split"),
        ("eval .", "not a run folder"),
        ("predict . --head e1", "--relation"),
    ],
)
def test_a_users_error_is_a_message_with_no_traceback(command, arguments, message):
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
    assert not Path("run").exists()


def test_help_and_inspect_import_neither_torch_nor_numba(command):
    for arguments in (["--help"], ["inspect", "ring.tsv"]):
        process = spawn("-X", "importtime", "-m", "fastkge", *arguments)
        imports = process.communicate()[1]
        assert process.returncode == 0
        assert "fastkge.cli" in imports
        assert "torch" not in imports
        assert " numba\n" not in imports


def test_the_command_line_turns_the_interpreter_on_and_the_api_says_how_to(command):
    arguments = [
        "ring.tsv",
        "--out",
        "run",
        "--backend",
        "triton",
        "--device",
        "cpu",
        "--max-steps",
        "1",
        "--json",
    ]
    assert (
        json.loads(spawn("-m", "fastkge", "train", *QUICK, *arguments).communicate()[0])["backend"]
        == "triton"
    )
    script = "import fastkge; fastkge.load_run('run', backend='triton', device='cpu')"
    assert "set TRITON_INTERPRET=1" in spawn("-c", script).communicate()[1]


def test_labels_print_whatever_the_locale(tmp_path):
    fastkge.train([("a", "r", "Zürich 東京")], model="transe", epochs=1, out=tmp_path)
    query = ["--head", "a", "--relation", "r", "--keep-known"]
    process = spawn("-m", "fastkge", "predict", str(tmp_path), *query, PYTHONIOENCODING="ascii")
    assert "Zürich 東京" in process.communicate()[0]


def test_sigterm_saves_and_then_stops(command):
    endless = ["--epochs", "1000000", "--set", "patience=0"]
    process = spawn("-m", "fastkge", "train", "ring.tsv", "--out", "run", *QUICK, *endless)
    assert any(line.startswith("epoch 2") for line in process.stderr)
    process.terminate()
    assert "--resume continues" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert len(fastkge.load_run("run").history) >= 2
