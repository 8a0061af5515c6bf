"""The shape of the package: its layers, its public names, and what it imports."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import arraystore as ars

PACKAGE = Path(ars.__file__).parent
LAYERS = [
    {"__main__"}, {"cli"}, {"bench"}, {"training", "opening"}, {"sparse"}, {"jobs"}, {"sources"},
    {"group"}, {"array"}, {"attrs"}, {"formats"}, {"virtual"}, {"conventions"}, {"model"}, {"engines"},
    {"storage"}, {"indexing"}, {"units", "caching", "forking"}, {"errors"},
]  # fmt: skip
HEAVY = {
    "h5py",
    "zarr",
    "numcodecs",
    "torch",
    "dask",
    "pyarrow",
    "rich",
    "loky",
    "matplotlib",
    "scipy",
    "xarray",
}


def depth(name):
    return next(number for number, layer in enumerate(LAYERS) if name in layer)


def test_imports_point_down_the_layers():
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                top, name, *_ = f"{prefix}{alias.name}.".split(".")
                if top == "arraystore" and name != "__version__" and depth(name) < depth(own):
                    upward.append(f"{path}: {name}")
    # An array's `mean` and its kin are jobs. It imports them when one is called, not on opening.
    assert upward == [f"{PACKAGE / 'array.py'}: jobs"]


def test_the_public_names_are_these():
    names = "Array ArrayStoreError Dataset Group Loader Reference SparseArray"
    names += " concat convert export open reduce transform verify"
    assert ars.__all__ == names.split()
    assert all(getattr(ars, name).__doc__ for name in ars.__all__)


def run(code, tmp_path):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import arraystore", HEAVY | {"numpy"}),
        (
            "from arraystore.cli.main import *; commands.main(['--help'], standalone_mode=False)",
            HEAVY | {"numpy"},
        ),
        ("import arraystore as a; a.open('s', 'a')", HEAVY | {"arraystore.jobs.reduce"}),
        ("import arraystore as a; list(a.Loader(a.convert([1], 's')))", HEAVY),
    ],
)
def test_no_library_is_loaded_before_it_is_needed(code, unwanted, tmp_path):
    done = run(f"{code}; import sys; print(*sys.modules)", tmp_path)
    assert done.returncode == 0, done.stderr
    assert unwanted & set(done.stdout.splitlines()[-1].split()) == set()


@pytest.mark.parametrize(
    ("module", "code", "extra"),
    [
        ("torch", "a.Loader([[1]], to='torch')", "torch"),
        ("scipy", "a.SparseArray({})", "sparse"),
        ("matplotlib", "sys.argv[1:] = 'bench x --plot p.png'.split(); main()", "plot"),
        ("distributed", "sys.argv[1:] = 'convert x y --scheduler z'.split(); main()", "dask"),
    ],
)
def test_a_missing_extra_is_named(module, code, extra, tmp_path):
    start = f"import sys; sys.modules['{module}'] = None; import arraystore as a"
    start += "; from arraystore.cli.main import main"
    assert f"'{extra}' extra" in run(f"{start}; {code}", tmp_path).stderr
