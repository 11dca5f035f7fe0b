import re
from pathlib import Path

import pytest

import fastkge

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("models", "own-model")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text("utf-8"), re.S)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_its_assertions_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in EXAMPLES[name]
    exec(EXAMPLES[name], {"__name__": "example"})


def test_a_run_of_a_users_class_asks_for_that_class(tmp_path):
    class Sum(fastkge.BilinearModel):
        def combine(self, entity, relation):
            return entity + relation

    fastkge.train("family", model=Sum, lift=16, max_steps=1, out=tmp_path, evaluate=False)
    with pytest.raises(fastkge.UserError, match="passing model=Sum"):
        fastkge.load_run(tmp_path)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
