"""Check that plain pip resolves requirements.txt, to exactly what pyproject.toml needs.

uv ignores the upper bound of a package's `requires-python`, so it can pin what pip rejects.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
REQUIREMENTS = ROOT / "requirements.txt"


def resolve_with_pip(dependencies: list[str]) -> set[str]:
    """Return the names that pip would install for `dependencies`, at the pinned versions."""
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet"]
    command += ["--report", "-", "--constraint", str(REQUIREMENTS), *dependencies]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    if process.returncode:
        sys.exit("pip cannot satisfy pyproject.toml with the pins of requirements.txt.")
    report = json.loads(process.stdout)
    return {canonicalize_name(package["metadata"]["name"]) for package in report["install"]}


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = map(Requirement, REQUIREMENTS.read_text(encoding="utf-8").splitlines())
    pinned = {canonicalize_name(p.name) for p in pins if not p.marker or p.marker.evaluate()}
    needed = resolve_with_pip(project["dependencies"])
    if pinned != needed:
        sys.exit(
            f"requirements.txt lacks {sorted(needed - pinned)} and needlessly pins "
            f"{sorted(pinned - needed)}. docs/architecture.md says how to regenerate it."
        )
    print(f"pip resolves all {len(pinned)} pins of requirements.txt.")


if __name__ == "__main__":
    main()
