"""Runs transformers' `Trainer`, and TRL's trainers, on the engine. Only the names in `__all__` are public."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from phalanx.errors import UsageError
from phalanx.integrations.deferred import deferring_weights
from phalanx.integrations.transformers.settings import ConfigSource, TrainerSettings
from phalanx.integrations.transformers.trainer import EngineTrainer, StockTrainer

__all__ = ["load_in_shards", "with_engine"]

TrainerClass = TypeVar("TrainerClass", bound=type)


def with_engine(trainer_class: TrainerClass, config: ConfigSource = None) -> TrainerClass:
    """Returns a subclass of `trainer_class` that trains on the engine.

    `config` is the engine's or DeepSpeed's, as a dict or a file's path, or a `phalanx.Config`.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, StockTrainer)):
        raise UsageError(
            f"with_engine takes transformers' Trainer or a subclass of it, not {trainer_class!r}; write "
            "with_engine(Trainer, config)(model=..., args=...)"
        )
    settings = TrainerSettings(config)
    if trainer_class is StockTrainer:
        bases: tuple[type, ...] = (EngineTrainer,)
    elif issubclass(trainer_class, EngineTrainer):
        bases = (trainer_class,)
    else:  # the class's own methods come first, and reach the engine's through `super()`
        bases = (trainer_class, EngineTrainer)

    @wraps(trainer_class.__init__)
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        with deferring_weights(enabled=settings.shards_weights):  # TRL loads the models that it is given by name
            super(made, self).__init__(*args, **kwargs)

    members = {"engine_settings": settings, "__init__": build, "__doc__": trainer_class.__doc__}
    made: Any = type(trainer_class.__name__, bases, members)
    return cast(TrainerClass, made)


@contextmanager
def load_in_shards() -> Iterator[None]:
    """Lets `from_pretrained` leave the weights in their files, from which each rank later reads its own shards."""
    with deferring_weights(enabled=True):
        yield
