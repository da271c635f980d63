"""The launcher's flags, declared once for every command that starts ranks."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import wraps
from typing import Annotated, Any

import typer

from phalanx.config.sections import int_from_env

# torchrun reads each of its options from a variable too.
_TEXTS = ("nnodes", "master_addr", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "local_addr")
_NUMBERS = ("node_rank", "master_port", "max_restarts")


def _multi_node(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Several nodes, as in torchrun", **options)


@dataclass(frozen=True)
class Flags:
    """The flags as they were typed, under torchrun's names. None stands for one that was not."""

    nproc: Annotated[
        str | None,
        typer.Option(
            "--nproc", "--nproc-per-node", metavar="N", help="Processes to start on this node, or gpu, cpu, auto."
        ),
    ] = None
    nnodes: Annotated[str | None, _multi_node("The number of nodes, or FEWEST:ALL.", metavar="N")] = None
    node_rank: Annotated[int | None, _multi_node("This node's rank, from 0.", min=0, metavar="N")] = None
    master_addr: Annotated[str | None, _multi_node("The first node's name or address.", metavar="HOST")] = None
    master_port: Annotated[
        int | None, _multi_node("A free port on the first node.", min=0, max=2**16 - 1, metavar="PORT")
    ] = None
    rdzv_backend: Annotated[
        str | None, _multi_node("static, or c10d to number the nodes as they come.", metavar="NAME")
    ] = None
    rdzv_endpoint: Annotated[str | None, _multi_node("The first node and its port.", metavar="HOST:PORT")] = None
    rdzv_id: Annotated[str | None, _multi_node("A name that all nodes of the job give.", metavar="NAME")] = None
    rdzv_conf: Annotated[str | None, _multi_node("As in join_timeout=600.", metavar="KEY=VALUE,...")] = None
    local_addr: Annotated[str | None, _multi_node("This node's address on the network to use.", metavar="HOST")] = None
    standalone: Annotated[bool | None, _multi_node("This node alone, even under srun.", "--standalone")] = None
    max_restarts: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="How often to start again after a failure.")
    ] = None
    run_dir: Annotated[str | None, typer.Option(metavar="DIR", help="Where the ranks keep their records.")] = None

    @property
    def given(self) -> list[str]:
        return [f"--{each.name.replace('_', '-')}" for each in fields(self) if getattr(self, each.name) is not None]

    def with_defaults(self, **defaults: Any) -> "Flags":
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def with_variables(self) -> "Flags":
        """Takes the flags that were not typed from torchrun's PET_* variables, as Kubeflow sets them."""
        flags = self.with_defaults(
            nproc=os.environ.get("PET_NPROC_PER_NODE") or None,
            standalone=(self.nnodes is None and bool(int_from_env("PET_STANDALONE"))) or None,
        )
        if flags.standalone:
            return flags.with_defaults(max_restarts=int_from_env("PET_MAX_RESTARTS"))
        texts = {name: os.environ.get(f"PET_{name.upper()}") or None for name in _TEXTS}
        if self.master_addr:  # which an endpoint would outrank
            del texts["rdzv_endpoint"]
        return flags.with_defaults(**texts, **{name: int_from_env(f"PET_{name.upper()}") for name in _NUMBERS})


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Expands a command's `flags` parameter into Typer options: --nproc in its place, and the others last."""
    flags = inspect.signature(Flags).parameters
    nproc, *others = flags.values()
    own = [nproc if name == "flags" else each for name, each in inspect.signature(command).parameters.items()]

    @wraps(command)
    def call(**given: Any) -> None:
        command(flags=Flags(**{name: given.pop(name) for name in flags}), **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *others)]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call
