"""Print pip constraints that hold each of the product's dependencies to its declared minimum."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for line in (*project["dependencies"], *extras["dask"], *extras["plot"], *extras["tables"]):
    print(re.sub(r"\[.*\]", "", line).replace(">=", "=="))
