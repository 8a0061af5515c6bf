"""Print pip constraints that hold each of the product's dependencies to its declared minimum."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
optional = [
    line for name in ("dask", "plot", "remote", "sparse", "tables") for line in extras[name]
]
for line in (*project["dependencies"], *optional):
    print(re.sub(r"\[.*\]", "", line).replace(">=", "=="))
