"""What a type checker, and so an editor, makes of ordinary scripts."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPT = """
import h5py
import numpy as np
import arraystore as ars

def total(array: ars.Array) -> float:
    return float(array[:].sum())

def count(group: ars.Group) -> int:
    return sum(len(member) for member in group.values() if isinstance(member, ars.Array))

with ars.open("a.h5") as file:
    rows: int = file["data/images"].shape[0] + count(file) + len(file["labels"])
    first: float = file["labels"][0] + total(file["labels"])
    has_zero = (file["records"]["age"] == 0).any() or (file["records"]["age"] / 2 > 9).any()
    names = [name.upper() for name in file if "x" in file[name].attrs]
store = ars.convert(h5py.File("a.h5"), "a.zarr", chunks=(1, 8), memory="1GiB")
store["x"][:5] = np.zeros(5)
store.create_array("y", (0, 3), "f4").append([[1, 2, 3]])
del store["y"]
values = store["x"][[1, 2]]
values = values.tolist()
joined = ars.concat([store["x"], ars.open("b.npy").lazy[::2]])
starts = [part.start for part in joined.parts]
data = ars.Dataset({"x": joined, "y": np.asarray(store["y"])})
train, held = ars.concat([data, data], weights=[0.7, 0.3]).split(0.9, 0.1)
for batch in ars.Loader(train, 8, shuffle=True):
    scaled: np.ndarray = batch["x"] / 255
    shifted = (1 - batch["x"] + 0.5 * abs(-batch["x"])).astype("f4")[batch["y"] > 0]
for x, y in ars.Loader((joined, joined), 8):
    loss = (x - y).mean().item()

reveal_type(ars.open("a")["x"].shape)
reveal_type(ars.convert("a", "b").attrs)
reveal_type(ars.export("a", "b")["x"][:])
reveal_type(ars.concat("*.h5").parts)
reveal_type(ars.concat([data]).windows(2).rows())
reveal_type(next(iter(ars.Loader(data)))["x"].shape)
ars.open("a")["x"].resize("ten")
"""
REVEALED = ["tuple[int, ...]", "Attrs", "ndarray", "Part", "ndarray", "tuple[int, ...]"]


def test_ordinary_scripts_pass_mypy_and_their_results_have_known_members(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    options = ["--check-untyped-defs", "--allow-untyped-defs", "--follow-imports=silent"]
    options += ["--cache-dir", ROOT / ".mypy_cache" / "scripts"]
    command = [sys.executable, "-m", "mypy", *options, script, "examples"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = re.findall(r"error: (.*)", output)
    assert len(errors) == 1 and '"resize"' in errors[0], output
    found = re.findall(r"Revealed type is (.*)", output.replace("builtins.", ""))
    assert all(name in shown for name, shown in zip(REVEALED, found, strict=True)), output


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("found = ars.open('a')", {"shape", "lazy", "create_array"}),
        ("found = ars.convert('a', 'b')['x']", {"shape", "lazy", "create_array"}),
        ("for found in ars.Loader([1]): pass", {"shape", "astype", "keys"}),
    ],
)
def test_editors_that_use_jedi_complete_the_results(line, offered):
    jedi = pytest.importorskip("jedi")
    script = jedi.Script(f"import arraystore as ars\n{line}\nfound.", project=jedi.Project(ROOT))
    assert offered <= {completion.name for completion in script.complete()}
