"""`make wheel-check`: install a built wheel and the local git URL elsewhere, then train, predict and export.

Each gets a new environment that borrows this one's dependencies, but not its editable install.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
SERVE = """
import json, sys, fastkge_export
assert fastkge_export.__file__.startswith(sys.prefix), fastkge_export.__file__
print(json.dumps(fastkge_export.Predictor("onnx").predict(head=sys.argv[1], relation=sys.argv[2])))
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(source, folder):
    venv.create(folder)
    python, fastkge = folder / "bin" / "python", folder / "bin" / "fastkge"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", source, cwd=folder
    )
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    run(
        fastkge,
        "train",
        "--out",
        "run",
        "--model",
        "complex",
        "--lift",
        "16",
        "--max-steps",
        "20",
        cwd=folder,
    )
    run(fastkge, "export", "run", "--out", "onnx", cwd=folder)
    head, relation = (
        json.loads((folder / "onnx" / f"{n}.json").read_bytes())[0] for n in ("entities", "relations")
    )
    predicted = run(fastkge, "predict", "run", "--head", head, "--relation", relation, "--json", cwd=folder)
    served = run(python, "-c", SERVE, head, relation, cwd=folder)
    assert json.loads(predicted)[0]["entity"] == json.loads(served)[0]["entity"]
    print(f"{source}: trains, predicts, exports and serves")


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(sys.executable, "-m", "build", "--outdir", scratch, cwd=ROOT)
        check(next(scratch.glob("*.whl")), scratch / "from-wheel")
        check(f"git+file://localhost{ROOT}", scratch / "from-git")


if __name__ == "__main__":
    main()
