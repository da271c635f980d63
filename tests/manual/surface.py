"""Lists what is public. Run it to write surface.txt.

Annotations and whatever a class inherits from a library are left out: they vary with Python and torch.
"""

import ast
import inspect
import runpy
from pathlib import Path

import typer

import phalanx
import phalanx.compat.deepspeed
import phalanx.integrations.lightning
import phalanx.integrations.transformers
import phalanx.ps
from phalanx.cli import app
from phalanx.finetune.config import JobConfig

PINNED = Path(__file__).with_name("surface.txt")
PROTOCOLS = ("__call__", "__enter__", "__exit__")
COMPRESSORS = {id(value): f"Compression.{name}" for name, value in vars(phalanx.ps.Compression).items()}


class Named(str):
    __repr__ = str.__str__


def signature(function):
    def plain(parameter):
        default = parameter.default
        if hasattr(default, "compress"):
            default = Named(COMPRESSORS[id(default)])
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([plain(each) for each in inspect.signature(function).parameters.values()]))


def members(cls):
    """Methods, properties, and the attributes that its methods set."""
    nodes = ast.walk(ast.parse(inspect.getsource(cls)))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    names = {node.attr for node in stored if ast.unparse(node.value) == "self"}
    for name in sorted({*names, *vars(cls), *getattr(cls, "__dataclass_fields__", ())}):
        if name in PROTOCOLS or not name.startswith("_"):
            yield name + (signature(value) if inspect.isfunction(value := vars(cls).get(name)) else "")


def names_of(module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            shared = (each for each in module.__all__ if each in vars(value))
            yield from (f"{path}.{each}" for each in sorted(getattr(value, "__all__", shared)))
        elif not inspect.isclass(value):
            yield path + signature(value)
        elif issubclass(value, Exception):
            yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
        elif value is phalanx.Config:  # its keys are listed below, and its methods are private
            yield path
        else:
            is_not_built_by_users = name == "DeepSpeedEngine" or "__init__" not in vars(value)
            yield path + ("" if is_not_built_by_users else signature(value))
            yield from (f"{path}.{member}" for member in members(value))


def keys():
    keys_of = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "keys.py"))["keys_of"]
    for label, section in (("config", phalanx.Config), ("job", JobConfig)):
        yield from (f"{label} {key.name} = {key.default}: {key.type}".replace("`", "") for key in keys_of(section))


def flags():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for each in command.params:
            is_option = each.param_type_name == "option"
            words = ", ".join([*each.opts, *each.secondary_opts]) if is_option else each.metavar
            value = " VALUE" if is_option and not each.is_flag else ""
            default = " (required)" if each.required else "" if each.default is None else f" = {each.default}"
            yield f"phalanx {name} {words}{value}{default}"


def surface():
    modules = (phalanx, phalanx.ps, phalanx.compat.deepspeed)
    modules += (phalanx.integrations.transformers, phalanx.integrations.lightning)
    return "\n\n".join("\n".join(lines) for lines in (*map(names_of, modules), keys(), flags())) + "\n"


if __name__ == "__main__":
    PINNED.write_text(surface(), "utf-8")
