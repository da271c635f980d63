"""Installs what this Python lacks, and then Phalanx with its extension, into a private folder.

Usage: python -m gpu_check.install WHEELS PRIVATE
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpu_check import ROOT
from gpu_check.requirements import BUILD_PROGRAMS, NEVER_REPLACED, name_of, project_requirements


def with_first(environment: Mapping[str, str], variable: str, *folders: Path) -> dict[str, str]:
    """A copy of the environment in which a search path, such as PATH, starts with `folders`."""
    parts = [*map(str, folders), environment.get(variable)]
    return {**environment, variable: os.pathsep.join(filter(None, parts))}


def using(private: Path) -> dict[str, str]:
    """The environment in which the private packages and programs come before the machine's."""
    targets = (private / "project", private / "packages")
    environment = with_first(os.environ, "PATH", *(target / "bin" for target in targets))
    return with_first(environment, "PYTHONPATH", *targets)


class OfflinePip:
    """Installs from one folder, whatever the machine's pip is configured to do. The folder may hold pip itself."""

    def __init__(self, wheels: Path) -> None:
        self._wheels = wheels
        carried = next(wheels.glob("pip-*.whl"), None)
        self._program = [str(carried / "pip")] if carried else ["-m", "pip"]

    def install(self, *arguments: str, environment: Mapping[str, str] = os.environ) -> str:
        command = [sys.executable, *self._program, "--isolated", "--disable-pip-version-check", "install", "--quiet"]
        command += ["--no-index", "--no-cache-dir", "--root-user-action=ignore", f"--find-links={self._wheels}"]
        environment = {**environment, "PIP_CONFIG_FILE": os.devnull}
        return subprocess.check_output([*command, *arguments], env=environment, text=True)

    def needed(self, *requirements: str) -> dict[str, str] | None:
        """The wheel of each package that is missing or too old, or None if the folder cannot meet the requirements."""
        try:
            report = json.loads(self.install("--dry-run", "--report=-", *requirements))
        except subprocess.CalledProcessError:
            return None
        return {name_of(item["metadata"]["name"]): item["download_info"]["url"] for item in report["install"]}


def install_missing(pip: OfflinePip, requirements: Iterable[str], target: Path) -> list[str]:
    """Returns the requirements that could not be met. The rest are installed, since most tests may do without them."""
    requirements, unmet = list(requirements), []
    if (needed := pip.needed(*requirements)) is None:
        each = {line: pip.needed(line) for line in requirements}
        unmet = [line for line, wheels in each.items() if wheels is None]
        needed = {name: url for wheels in each.values() for name, url in (wheels or {}).items()}
    urls = sorted(url for name, url in needed.items() if name not in NEVER_REPLACED)
    receipt = target / "wheels.json"
    # Installing the same wheels again would renew nanobind's headers, and so rebuild the extension.
    if not (receipt.exists() and json.loads(receipt.read_text()) == urls):
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        if urls:
            pip.install("--no-deps", "--no-compile", f"--target={target}", *urls)
        receipt.write_text(json.dumps(urls))
    return unmet


def main() -> None:
    wheels, private = map(Path, sys.argv[1:])
    pip, programs = OfflinePip(wheels), [name for name in BUILD_PROGRAMS if not shutil.which(name)]
    unmet = install_missing(pip, [*project_requirements(), *programs], private / "packages")
    names = sorted(info.stem for info in (private / "packages").glob("*.dist-info"))
    print(f"private packages: {', '.join(names) or 'none'}")
    if unmet:
        print(f"neither this Python nor {wheels} satisfies {', '.join(unmet)}; see `make gpu-wheels`")
    shutil.rmtree(private / "project", ignore_errors=True)
    options = ["--no-deps", "--no-compile", "--no-build-isolation", f"--config-settings=build-dir={private / 'cmake'}"]
    try:
        pip.install(*options, f"--target={private / 'project'}", str(ROOT), environment=using(private))
    except subprocess.CalledProcessError:
        sys.exit("the extension could not be built, so the stages run without it")
    sys.exit(bool(unmet))


if __name__ == "__main__":
    main()
