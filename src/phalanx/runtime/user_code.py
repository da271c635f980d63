"""Tells the user's own Python modules from those of libraries, by who provides them and not by their paths' names.

A module belongs to a library if it lies in one of the interpreter's site directories, in a source tree of another
project (a checkout, or an editable install), or beside the metadata of a distribution that lists it (a zip file, or a
folder on the path). Any other module is the user's.
"""

import site
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

FRAMEWORKS = frozenset(("torch", "transformers", "peft", "phalanx"))  # libraries, even if they define the model
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


class UserCode:
    """Decides which modules are the user's.

    The modules named in `own` are, wherever they are installed. So is the rest of their distributions and projects,
    and any project that holds the script or the working directory.
    """

    def __init__(self, own: Iterable[str] = ()) -> None:
        script = getattr(sys.modules.get("__main__"), "__spec__", None)  # set by `python -m`
        names = [name for name in {*own, script.name if script else "__main__"} if not is_framework(name)]
        self._packages = {"__main__", "__mp_main__", *map(_top_level, names)}
        self._roots = {root for name in (*names, "__main__") if (root := _import_root(name))}
        self._verdicts: dict[str, bool] = {}

    def owns(self, module: str | None) -> bool:
        """Returns whether the module of that name is the user's."""
        module = module or "builtins"
        if module not in self._verdicts:
            self._verdicts[module] = self._decide(module)
        return self._verdicts[module]

    def _decide(self, module: str) -> bool:
        package = _top_level(module)
        if package in self._packages:
            return True
        if is_framework(module):
            return False
        root = _import_root(module)
        if root is None:  # made in memory, or only a namespace
            return True
        in_site = root in _site_directories()
        if not in_site and (project := _project_of(root)):
            return any(place.is_relative_to(project) for place in (*self._roots, Path.cwd()))
        if in_site and root not in self._roots:  # spares the reading of all metadata
            return False
        providers = [packages for packages in _distributions(root) if package in packages]
        if providers:
            return any(packages & self._packages for packages in providers)
        return not in_site


def is_framework(module: str) -> bool:
    """Returns whether a module is part of Python or of `FRAMEWORKS`."""
    package = _top_level(module)
    return package in FRAMEWORKS or (package in sys.stdlib_module_names and package != "__main__")


def _top_level(module: str) -> str:
    return module.partition(".")[0]


def _import_root(module: str) -> Path | None:
    """Returns the folder or zip file that holds a module's top-level package."""
    for name in (_top_level(module), module):  # a namespace package has no file of its own
        if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):  # `getattr` could import
            depth = name.count(".") + (Path(file).stem == "__init__")
            folders = Path(file).absolute().parents
            return folders[min(depth, len(folders) - 1)].resolve()
    return None


def _site_directories() -> set[Path]:
    return {Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())}


def _project_of(root: Path) -> Path | None:
    """Returns the source tree whose packages are in `root`, as in a flat layout or one with `src/`."""
    if any(root.glob("*.dist-info")):  # packages were installed here, whatever lies around them
        return None
    for folder in (root, root.parent) if root.is_dir() else ():
        if any((folder / name).is_file() for name in _PROJECT_FILES):
            return folder
    return None


@cache
def _distributions(root: Path) -> list[set[str]]:
    """Returns the top-level packages of each distribution that is installed in `root`."""
    found = []
    for distribution in metadata.distributions(path=[str(root)]):
        # `Distribution.files` would take seconds for a whole environment.
        listing = distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or ""
        found.append({_top_level(line.partition("/")[0]) for line in listing.splitlines()})
    return found
