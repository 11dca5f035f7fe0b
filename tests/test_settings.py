import re
from pathlib import Path

import pytest

import fastkge
from fastkge.defaults import fit_to_graph
from fastkge.presets import PRESETS, load_preset
from fastkge.settings import parse_settings
from tests.harness.graphs import random_graph, ring


def no_work():
    raise AssertionError("the data was read before the settings were checked")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 3}, "no setting 'batchsize': did you mean batch_size"),
        ({"loss": "hinge"}, "loss='hinge' should be 'sigmoid' or 'softmax'"),
        ({"precision": "fp8"}, "precision='fp8' should be 'auto', or 'fp32', 'bf16' or 'int16'"),
        ({"model": "rotate"}, "model='rotate' should be one of sdformer, transe"),
        ({"lr": 0}, "lr=0 should be greater than 0"),
        ({"lr": float("nan")}, "lr=nan should be a finite number"),
        ({"hid_drop": 1}, "hid_drop=1 should be less than 1"),
        ({"weight_decay": 20, "lr": 0.1}, "lower weight_decay or lr"),
        ({"tokens": 3}, "tokens=3 must divide dim=256: use one of 1, 2, 4"),
        ({"heads": 5}, "heads=5 must divide"),
        ({"batch_size": 1}, "batch_size must be at least 2"),
        ({"kernel_sizes": "99x3"}, "99"),
        ({"row_updates": True, "candidates": "all"}, "row_updates needs candidates=shared"),
        ({"answers": "all"}, "needs candidates=all"),
        ({"model": "transe", "tokens": 2}, "tokens is a setting of sdformer, not of transe"),
        ({"reciprocal": False}, "reciprocal is a setting of transe"),
        ({"model": "distmult", "lift": 16, "dim": 13}, "16"),
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"preset": "paper"}, "no preset 'paper'.*sdformer-paper-wn18rr"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused_by_name_before_any_work(settings, message, tmp_path):
    with pytest.raises(fastkge.UserError, match=message):
        fastkge.train(no_work, out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [name for name in PRESETS if "paper" in name])
def test_a_paper_preset_leaves_nothing_to_the_graphs_defaults(name):
    assert fit_to_graph(PRESETS[name], ring()) == parse_settings(PRESETS[name])


def test_arguments_override_a_preset_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b'\xef\xbb\xbfmodel = "transe"\r\ndim = 12\r\nepochs = 9\r\n')
    settings = fastkge.train(ring(), preset=path, epochs=1).settings
    assert (settings.model, settings.dim, settings.epochs) == ("transe", 12, 1)


def test_a_broken_preset_file_is_refused_with_its_line(tmp_path):
    (tmp_path / "mine.toml").write_text("dim = 12\nloss = softmax\n")
    with pytest.raises(fastkge.UserError, match=r"mine\.toml.*line 2"):
        load_preset(tmp_path / "mine.toml")


def test_the_docs_name_every_setting_and_preset():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text(encoding="utf-8")
    assert {*fastkge.Settings.model_fields, *PRESETS} <= set(re.findall(r"`([\w-]+)`", page))


def test_row_updates_are_chosen_for_a_large_table_but_never_by_a_paper_preset():
    large = random_graph(200_000, 3, 100, 10)
    assert fit_to_graph({}, large).row_updates
    assert not fit_to_graph({}, ring()).row_updates
    assert not fit_to_graph({"row_updates": False}, large).row_updates
    assert not fit_to_graph(PRESETS["sdformer-paper-wn18rr"], large).row_updates
