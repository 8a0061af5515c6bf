"""Every Python that a test starts runs this first, and so has the guard of loopback.py too."""

import importlib.util
import os
import sys

_path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "loopback.py")
_spec = importlib.util.spec_from_file_location("inherited_guard", _path)
_guard = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_guard)
sys.addaudithook(_guard.audit)
