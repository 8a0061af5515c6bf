"""What other systems do differently, by imitation."""

import errno
import fcntl
import os
import subprocess
import sys
from types import SimpleNamespace

from arraystore.storage import system


def test_sync_falls_back_where_macos_has_no_full_sync(monkeypatch):
    def refuse(fd, command):
        raise OSError(errno.ENOTTY, os.strerror(errno.ENOTTY))

    synced = []
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "fsync", synced.append)
    system.sync(7)
    assert synced == [7]


def test_import_on_windows_points_to_wsl():
    code = "import sys; sys.platform = 'win32'; import arraystore"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError" in result.stderr and "use WSL" in result.stderr
