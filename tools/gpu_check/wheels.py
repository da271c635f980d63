"""Fills a folder with the wheels that another machine lacks. It runs where there is a network.

pip resolves everything for the target, and only the wheels that the target's own packages cannot stand for are kept.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement

from gpu_check.requirements import BUILD_PROGRAMS, NEVER_REPLACED, PROJECT, name_of, project_requirements

Installed = Mapping[str, str | None]  # each package's version, if it is known
_ASSUMED = (*NEVER_REPLACED, "transformers")


def read_installed(words: Iterable[str]) -> dict[str, str | None]:
    """Each word is NAME, NAME==VERSION, or a file of them such as the output of `pip freeze`."""
    text = "\n".join(Path(word).read_text("utf-8") if Path(word).is_file() else word for word in words)
    text = re.sub(r"(?m)#.*|^-.*| @ .*", "", text)  # comments, editable installs and direct URLs
    installed: dict[str, str | None] = {}
    for word in text.replace(",", " ").split():
        if not (found := re.fullmatch(r"([\w.-]+)(?:==(\S+))?", word)) or word.endswith(".txt"):
            raise ValueError(f"{word} is neither a file, nor NAME, nor NAME==VERSION")
        installed[name_of(word)] = found[2] or installed.get(name_of(word))
    return installed


def platform_tags(platform: str) -> list[str]:
    """A glibc also runs the wheels of older ones, but pip matches the number in a tag exactly."""
    if not (found := re.fullmatch(r"manylinux_2_(\d+)_(\w+)", platform)):
        return [platform]
    return [*(f"manylinux_2_{minor}_{found[2]}" for minor in range(int(found[1]), 4, -1)), f"manylinux2014_{found[2]}"]


def lacking(lines: Iterable[str], wheels: Iterable[Path], installed: Installed, markers: dict[str, str]) -> set[Path]:
    """Those of `wheels` that the requirements in `lines` lead to, without passing through an installed package."""
    by_name = {name_of(wheel.name.partition("-")[0]): wheel for wheel in wheels}
    waiting, seen, kept = [Requirement(line) for line in lines], set(), set()
    while waiting:
        requirement = waiting.pop()
        name = name_of(requirement.name)
        if requirement in seen or name in NEVER_REPLACED:
            continue
        seen.add(requirement)
        wheel = by_name.get(name)
        if name in installed and _is_satisfied(requirement, installed[name], wheel):
            if not (wheel and requirement.extras):  # an extra's packages may be missing all the same
                continue
        elif wheel:
            kept.add(wheel)
        else:
            raise ValueError(f"only the target's Python needs {requirement}; run this with Python of its version")
        environments = [{**markers, "extra": extra} for extra in ("", *requirement.extras)]
        waiting += [need for need in _needs(wheel) if not need.marker or any(map(need.marker.evaluate, environments))]
    return kept


def _is_satisfied(requirement: Requirement, version: str | None, wheel: Path | None) -> bool:
    if version:
        return requirement.specifier.contains(version, prereleases=True)
    # An unknown version may be too old. A pure-Python wheel is small, so it is kept in case; a compiled one is not.
    is_small = wheel is not None and wheel.name.endswith("-any.whl") and name_of(requirement.name) not in _ASSUMED
    return not (requirement.specifier and is_small)


def _needs(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        path = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return [Requirement(line) for line in message_from_bytes(archive.read(path)).get_all("Requires-Dist", [])]


def write_empty_wheel(folder: Path, name: str, version: str, needs: Iterable[str] = ()) -> Path:
    wheel, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join(fields))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return wheel


def _version_there(name: str, installed: Installed) -> str:
    """The target's version of a dependency, or else the oldest that the project allows."""
    allowed = next(Requirement(line).specifier for line in PROJECT["dependencies"] if name_of(line) == name)
    if (version := installed[name]) and allowed.contains(version):
        return version.partition("+")[0]
    return next(bound.version for bound in allowed if bound.operator == ">=")


def _download(lines: list[str], installed: Installed, scratch: Path, python: str, platform: str) -> list[Path]:
    # An empty torch keeps pip from downloading the real one, with gigabytes of CUDA libraries, for peft's sake.
    torch = write_empty_wheel(scratch, "torch", _version_there("torch", installed))
    transformers = f"transformers=={_version_there('transformers', installed)}"  # the other wheels must suit it
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={scratch / 'all'}"]
    command += [f"--python-version={python}", *(f"--platform={tag}" for tag in platform_tags(platform))]
    subprocess.run([*command, torch, transformers, *lines], check=True)
    return list((scratch / "all").glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the wheels that it holds are replaced")
    parser.add_argument("--python", required=True, help="the target's version, such as 3.12")
    parser.add_argument("--platform", required=True, help="the target's wheel tag, such as manylinux_2_28_x86_64")
    parser.add_argument("--has", nargs="*", default=[], help=read_installed.__doc__)
    options = parser.parse_args()
    lines = [*project_requirements(), *BUILD_PROGRAMS, "pip>=23.1"]
    markers = {"python_version": ".".join(options.python.split(".")[:2]), "python_full_version": options.python}
    markers |= {"sys_platform": "linux", "platform_system": "Linux"}
    markers |= {"platform_machine": "aarch64" if options.platform.endswith("aarch64") else "x86_64"}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            installed = dict.fromkeys(_ASSUMED) | read_installed(options.has)
            wheels = _download(lines, installed, Path(scratch), options.python, options.platform)
            kept = lacking(lines, wheels, installed, markers)
        except ValueError as error:
            parser.error(str(error))
        except subprocess.CalledProcessError:
            sys.exit(f"pip could not download the wheels for Python {options.python} on {options.platform}")
        options.folder.mkdir(parents=True, exist_ok=True)
        for old in options.folder.glob("*.whl"):
            old.unlink()
        for wheel in sorted(kept):
            print(f"{wheel.stat().st_size / 2**20:6.1f} MiB  {wheel.name}")
            shutil.copy(wheel, options.folder)
        print(f"{sum(wheel.stat().st_size for wheel in kept) / 2**20:6.1f} MiB  in {options.folder}")


if __name__ == "__main__":
    main()
