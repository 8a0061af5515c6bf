"""h5py's own tests, run against `arraystore.h5py`. Each that does not pass has its reason here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

import h5py_suite

MANUAL = Path(__file__).parents[2] / "docs/from-h5py.md"
# Each pattern is sought in the names of tests, which look like `test_file::TestMPI::test_mpio`.
REASONS = {
    "TestMPI": "MPI is not offered.",
    "TestDrivers|TestDriverRegistration|test_extra_args": "Drivers are not offered.",
    "SwmrWrite|TestSWMRMode|from_rw_swmr_file": "Writing in SWMR mode is not offered.",
    "TestFileImage": "It makes a File from an identifier.",
    "test_create_bitfield|complex::test_explicit_create": "It makes a Datatype from an identifier.",
    "TestCloseInvalidatesOpenObjectIDs": "It asks for the identifier of a closed file.",
    "test_autoclose": "It counts libhdf5's open identifiers, and a File holds one more.",
    "test_allow_unknown_filter": "It reads a private attribute.",
    "test_compression_number": "It patches a private constant, which reaches only our copy of it.",
    "TestBitfield::test_b8_bool": "It needs PyTables, with which it can fail on h5py itself.",
    "Locking::test_multiprocess": "In h5py 3.15 it seeks h5py's folder from the module's `__file__`.",
    "test_dump_error": "It expects that a File cannot be pickled.",
}
STORE_REASONS = {
    "test_copy_refs|test_copy_external_links": "A copy from a store cannot expand these.",
    "from_rw_swmr_file": REASONS["SwmrWrite|TestSWMRMode|from_rw_swmr_file"],
}


def run(tmp_path, *arguments):
    command = [sys.executable, h5py_suite.__file__, tmp_path / "found.json", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    passed = {name for name, outcome in found["outcomes"].items() if outcome == "passed"}
    return found["outcomes"], passed, set(found["borrowers"])


def unexplained(outcomes, reasons):
    """A skipped test needs no reason of ours, since h5py skips it on this platform."""
    return {
        name: outcome
        for name, outcome in outcomes.items()
        if outcome not in ("passed", "skipped") and not re.search("|".join(reasons), name)
    }


def test_nine_in_ten_pass_on_hdf5_files_and_the_manual_has_the_count(tmp_path):
    outcomes, passed, borrowers = run(tmp_path)
    assert unexplained(outcomes, REASONS) == {}
    assert len(passed) >= 0.9 * len(outcomes) > 600
    unaided = outcomes.keys() - borrowers
    assert len(passed & unaided) >= 0.9 * len(unaided)
    manual = " ".join(MANUAL.read_text().split())
    if f"h5py {h5py.__version__} has {len(outcomes)} " in manual:
        stated = map(int, re.findall(r"\| (\d+) \| [\d.]+% ", manual))
        skipped = list(outcomes.values()).count("skipped")
        failed = len(outcomes) - len(passed) - skipped
        found = [len(passed - borrowers), len(passed & borrowers), failed, skipped]
        # h5py skips a few by platform, and five depend on the installed PyTables.
        assert list(stated) == pytest.approx(found, abs=9)


def test_those_of_groups_and_indices_pass_on_stores(tmp_path):
    chosen = "(test_group.py or test_slicing.py) and not TestTrackOrder"  # The rest take a minute.
    outcomes, passed, borrowers = run(tmp_path, "--stores", "-k", chosen)
    # What is done with a borrowed identifier never reaches the store.
    unaided = {name: outcome for name, outcome in outcomes.items() if name not in borrowers}
    assert unexplained(unaided, STORE_REASONS) == {}
    assert len(passed - borrowers) >= 0.9 * len(unaided) > 100
