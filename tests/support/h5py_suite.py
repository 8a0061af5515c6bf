"""Run the high-level tests of the installed h5py against `arraystore.h5py`, from where they lie.

    python tests/support/h5py_suite.py OUTCOMES.json [--stores] [--shared] [pytest's arguments]

h5py's test modules are made to find our classes under h5py's names. With `--stores`, every file that
they create is a store. With `--shared`, every file is changed as if other processes had it too.

Many tests prepare or inspect a high-level call through libhdf5's identifiers. The package refuses
to give those, so they are lent here, and the tests that borrow one are counted apart.
"""

import builtins
import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import h5py
import pytest

import arraystore.h5py as ours
from arraystore.formats import suffixes
from arraystore.h5py import handles
from arraystore.h5py.sessions.session import READ, WRITE, Unnamed, high_level
from arraystore.storage import system

TESTS = Path(h5py.__file__).parent / "tests"
# These modules test the low-level bindings, h5py's private helpers, or a bucket on the internet.
NOT_RUN = ["test_h5*", "test_objects.py", "test_selections.py", "test_lowlevel_vds.py"]
NOT_RUN += ["test_ros3.py"]


def import_for_tests(name, globals=None, locals=None, fromlist=(), level=0, *, real=__import__):
    module = real(name, globals, locals, fromlist, level)
    asked_by_test = (globals or {}).get("__name__", "").startswith("h5py.tests")
    return ours if asked_by_test and module is h5py else module


class Recorder:
    """Notes the outcome of each test, and which tests borrowed an identifier."""

    def __init__(self):
        self.outcomes, self.borrowers, self.current, self.lender = {}, set(), None, None

    def pytest_collection_finish(self, session):
        from h5py.tests.common import TestCase

        # After the public check, this helper would repeat it on a private reader of h5py's.
        TestCase.assertNumpyBehavior = functools.partialmethod(
            TestCase.assertNumpyBehavior, skip_fast_reader=True
        )
        ours.HLObject.id = ours.HLObject._id = property(self.lend)
        ours.AttributeManager.get_id = lambda attrs, name: self.real(attrs._parent).attrs.get_id(
            name
        )
        ours.HLObject.__init__ = lambda new, identifier: self.take_back(new, identifier)

    def real(self, owner):
        self.borrowers.add(self.current)
        self.lender, writable = owner, owner._handle.mode != "r"
        with owner._using(WRITE if writable else READ) as real:
            if writable:
                owner._handle.session.note("elements", owner._place)
                owner._handle.session.note("other", owner._place)
            return real

    def lend(self, owner, own=ours.HLObject.id.fget):
        if isinstance(owner._handle.session, Unnamed):  # These do give their identifiers.
            return own(owner)
        real = self.real(owner)
        return real.file.id if isinstance(owner, ours.File) else real.id

    def take_back(self, new, identifier):
        """Wrap what a test has made with a borrowed identifier."""
        self.borrowers.add(self.current)
        made = self.lender._wrap(high_level(identifier))
        if type(made) is not type(new):
            raise ValueError(f"{identifier} is not the identifier of a {type(new).__name__}")
        vars(new).update(vars(made))

    def pytest_runtest_logstart(self, nodeid):
        self.current = nodeid.split(".py::")[0].rpartition("/")[2] + nodeid.split(".py", 1)[1]
        self.outcomes[self.current] = "passed"

    def pytest_runtest_makereport(self, call):
        if call.excinfo is not None:
            self.outcomes[self.current] = f"{call.excinfo.typename}: {call.excinfo.value}"

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self.outcomes[self.current] = "skipped"
        elif report.failed and self.outcomes[self.current] == "passed":
            self.outcomes[self.current] = report.longreprtext.splitlines()[-1]


def share_every_file():
    """Make each new file go on as a change to an existing one, which other processes have too."""
    open_path = handles.open_path

    def opened_and_shared(*arguments):
        handle = open_path(*arguments)
        if handle.mode != "r":
            handle.flush()
            handle.session.share()
        return handle

    handles.open_path = opened_and_shared


def main(out, *arguments):
    if "--stores" in arguments:
        suffixes.named_kind = lambda path: "zarr"
    if "--shared" in arguments:
        share_every_file()
    system.sync = lambda fd, directory=False: None  # No power is cut here.
    builtins.__import__ = import_for_tests
    recorder = Recorder()
    modules = [str(p) for p in sorted(TESTS.rglob("test_*.py")) if not any(map(p.match, NOT_RUN))]
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = scratch
        options = [
            "-q",
            "-rN",
            "--tb=no",
            "--assert=plain",
            "--disable-warnings",
            "-c",
            "/dev/null",
        ]
        options += ["-p", "no:cacheprovider", "--rootdir", str(TESTS), f"--basetemp={scratch}/tmp"]
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        options += [given for given in arguments if given not in ("--stores", "--shared")]
        pytest.main([*options, *modules], plugins=[recorder])
    found = {"outcomes": recorder.outcomes, "borrowers": sorted(recorder.borrowers)}
    Path(out).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
