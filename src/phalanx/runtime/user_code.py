"""Tells the user's own Python modules from those of libraries, by who provides them and not by their paths' names.

A module belongs to a library if it lies in one of the interpreter's site directories, or beside the metadata of a
distribution that lists it (a zip file, or a folder on the path). Any other module is the user's. That includes every
checkout and editable install: following a library's state only costs time, and missing the user's changes results.
"""

import site
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

# These are libraries, even if they define the model.
FRAMEWORKS = frozenset(("torch", "transformers", "peft", "lightning", "phalanx"))


class UserCode:
    """Decides which modules are the user's.

    The modules named in `own` are, wherever they are installed. So is the rest of their distributions.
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
        if in_site and root not in self._roots:  # spares the reading of all metadata
            return False
        providers = [packages for packages in _distributions(root) if package in packages]
        if providers and (in_site or not _is_source_tree(root)):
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


def _is_source_tree(root: Path) -> bool:
    """Setuptools leaves an `.egg-info` in a checkout, where an installer would leave a `.dist-info`."""
    return root.is_dir() and any(root.glob("*.egg-info")) and not any(root.glob("*.dist-info"))


@cache
def _distributions(root: Path) -> list[set[str]]:
    """Returns the top-level packages of each distribution that is installed in `root`."""
    found = []
    for distribution in metadata.distributions(path=[str(root)]):
        # `Distribution.files` would take seconds for a whole environment.
        listing = distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or ""
        found.append({_top_level(line.partition("/")[0]) for line in listing.splitlines()})
    return found
