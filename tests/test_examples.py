"""The examples, and the code in the docs, run."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import click
import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arraystore as ars
from arraystore.cli.main import commands
from examples import decimate, write_batches

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_runs(tmp_path):
    assert python(ROOT / "examples/quickstart.py", cwd=tmp_path).count(": True") == 2


def test_decimating_by_channel_or_by_time_equals_doing_it_whole(tmp_path):
    signal = np.random.default_rng(0).normal(size=(300_000, 3))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=signal, chunks=(5000, 3), compression="gzip")
    python(ROOT / "examples/decimate.py", "in.h5", "x", "out.h5", cwd=tmp_path)
    assert_allclose(ars.open(tmp_path / "out.h5")["x"], decimate.decimate(signal))
    made = decimate.by_time(ars.open(tmp_path / "in.h5")["x"], tmp_path / "out", block=100_000)
    assert_allclose(made, decimate.decimate(signal), atol=1e-5)


@pytest.mark.parametrize("write", [write_batches.all_at_once, write_batches.as_they_come])
def test_batches_are_written_with_their_labels(write, layout, tmp_path):
    store = write(write_batches.batches(5, (12, 2, 2, 64)), tmp_path / "s", layout)
    for name in ("features", "labels"):
        assert_array_equal(
            store[name], np.concatenate([b[name] for b in write_batches.batches(5, (12, 2, 2, 64))])
        )


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_the_code_in_the_docs_runs(page, tmp_path):
    if "torch" in code_of(page):
        pytest.importorskip("torch")
    python("-c", code_of(page), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_reference_has_every_public_name_argument_and_flag():
    names = set(ars.__all__)
    for thing in (getattr(ars, name) for name in ars.__all__ if name != "ArrayStoreError"):
        members = vars(thing) if inspect.isclass(thing) else {}
        public = {name: member for name, member in members.items() if not name.startswith("_")}
        names |= public.keys()
        for function in [thing, *filter(inspect.isfunction, public.values())]:
            names |= inspect.signature(function).parameters.keys()
    context = click.Context(commands)
    for command in commands.list_commands(context):
        for option in commands.get_command(context, command).params:
            names |= {flag for flag in option.opts + option.secondary_opts if flag[0] == "-"}
    # Users never make an Array or a Group from a node, and the statistics have a page of their own.
    names -= {"self", "node", "options", "axis", "out", "keepdims", "ddof"}
    assert names - set(re.findall(r"[\w-]+", (ROOT / "docs/reference.md").read_text())) == set()
