"""Lists the statements that the GPU tests did not run, in the functions and classes that deal with CUDA.

`make coverage-gpu` measures and then calls this. The list includes those functions' branches for the CPU.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import coverage

DEALS_WITH_CUDA = re.compile(
    r"(?i)cuda|nccl|triton|pinned|pin_memory|(current|record|wait)_stream|\bCopier\b|_flash|Mirrored|on_card"
)
# These name CUDA only in text or in estimates, and need no device.
WITHOUT_A_DEVICE = ("diagnose/", "compat/torchtune/", "compat/deepspeed_", "config/", "cli/")


def cuda_lines(node: ast.AST, is_inside: bool = False) -> Iterator[int]:
    """The lines of each function whose code, or whose class's name, mentions CUDA."""
    if isinstance(node, ast.ClassDef):
        is_inside |= bool(DEALS_WITH_CUDA.search(node.name))
    elif isinstance(node, ast.FunctionDef):
        names = (getattr(part, key, None) for part in ast.walk(node) for key in ("id", "attr", "arg", "name", "value"))
        is_inside |= any(isinstance(name, str) and " " not in name and DEALS_WITH_CUDA.search(name) for name in names)
    if is_inside and isinstance(node, ast.stmt):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from cuda_lines(child, is_inside)


def main() -> None:
    measured, total, missed = coverage.Coverage(), 0, 0
    measured.combine()
    measured.load()
    for path in sorted(Path("src/phalanx").rglob("*.py")):
        if not path.relative_to("src/phalanx").as_posix().startswith(WITHOUT_A_DEVICE):
            _, statements, _, missing, _ = measured.analysis2(str(path.resolve()))
            source = path.read_text("utf-8")
            lines = set(cuda_lines(ast.parse(source), bool(DEALS_WITH_CUDA.search(path.stem)))) & set(statements)
            for line in sorted(lines & set(missing)):
                print(f"{path}:{line}: {source.splitlines()[line - 1].strip()}")
            total, missed = total + len(lines), missed + len(lines & set(missing))
    print(f"The GPU tests ran {total - missed:,} of the {total:,} statements in code that deals with CUDA.")


if __name__ == "__main__":
    main()
