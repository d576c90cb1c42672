"""Prints what kernelpick and the given extras depend on, as a requirements file for pip.

It is for environments that hold nothing else: make's, CI's and the Docker images'. There
xgboost-cpu can stand in for xgboost, which saves hundreds of megabytes of CUDA libraries.
Install kernelpick itself with --no-deps afterwards.
"""

import re
import sys
import tomllib
from pathlib import Path


def requirements(extras: list[str]) -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = (line for extra in extras for line in project["optional-dependencies"][extra])
    lines = [*project["dependencies"], *optional]
    if sys.platform == "darwin":  # Its xgboost has no CUDA, and it has no xgboost-cpu.
        return lines
    return [re.sub(r"^xgboost\b", "xgboost-cpu", line) for line in lines]


if __name__ == "__main__":
    print(*requirements(sys.argv[1:]), sep="\n")
