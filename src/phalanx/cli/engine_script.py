"""`python -m phalanx.cli.engine_script FILE SCRIPT [ARGS]...` is a rank of `phalanx run --engine`.

It changes transformers' modules as the script imports them and no sooner, since scripts set variables such as
HF_HOME and CUDA_VISIBLE_DEVICES first.
"""

import os
import runpy
import sys
from collections.abc import Callable, Mapping
from functools import cache, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from phalanx.errors import warn
from phalanx.integrations.config_source import TrainerConfig

_OTHER_ENGINES = ("deepspeed", "fsdp", "fsdp_config")


class _AfterImport(MetaPathFinder):
    """Calls a function with each of some modules, once that has been executed."""

    def __init__(self, actions: Mapping[str, Callable[[Any], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            self._actions[name](module)

        loader.exec_module = execute_and_change
        return spec


class _Changes:
    def __init__(self, file: str) -> None:
        self._file, self._config = file, TrainerConfig(file)
        self.trainer_class: Any = None

    def to_arguments(self, module: Any) -> None:
        usual = module.TrainingArguments.__post_init__

        @wraps(usual)
        def set_up(args: Any) -> None:
            from phalanx.integrations.processes import prepare_arguments

            for name in (name for name in _OTHER_ENGINES if getattr(args, name, None)):
                if name != "fsdp_config" and not _is_same_file(getattr(args, name), self._file):
                    _warn_once(f"--engine {self._file} takes the place of the training argument {name}")
                setattr(args, name, None)
            prepare_arguments(self._config.given, args)
            usual(args)

        module.TrainingArguments.__post_init__ = set_up

    def to_models(self, module: Any) -> None:
        if self._config.shards_weights:
            from phalanx.integrations.deferred import defer_from_now_on

            defer_from_now_on(module.PreTrainedModel)

    def to_trainer(self, module: Any) -> None:
        from phalanx.integrations.transformers import with_engine

        module.Trainer = self.trainer_class = with_engine(module.Trainer, self._file)


def _is_same_file(value: object, file: str) -> bool:
    return isinstance(value, str) and os.path.exists(value) and os.path.samefile(value, file)


@cache
def _warn_once(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        warn(message)


def main(file: str, script: str, *arguments: str) -> None:
    changes = _Changes(os.path.abspath(file))
    actions = {
        "transformers.training_args": changes.to_arguments,
        "transformers.modeling_utils": changes.to_models,
        "transformers.trainer": changes.to_trainer,
    }
    sys.meta_path.insert(0, _AfterImport(actions))
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")
    if changes.trainer_class is None or not changes.trainer_class.instances_made:
        _warn_once(f"{script} made no Trainer of transformers', so --engine had no effect")


if __name__ == "__main__":
    main(*sys.argv[1:])
