"""Recognises a block in which none of the user's code runs, so that what one call of it does holds for later ones."""

from torch import nn

from phalanx.model.observers import is_unobserved
from phalanx.model.patching import has_own_forward
from phalanx.runtime.user_code import is_framework


class LibraryBlock:
    def __init__(self, block: nn.Module) -> None:
        """`parts` holds the block's modules if they are all of torch, transformers or peft, and else none."""
        parts = list(block.modules())
        self.parts = parts if all(is_framework(type(part).__module__) for part in parts) else []
        self._children = [(part._modules, dict(part._modules)) for part in self.parts if part._modules]

    def is_untouched(self) -> bool:
        """Whether the script has put no hook, `forward` or module inside it. The block's own hooks run outside."""
        if not self.parts or not all(map(is_unobserved, self.parts[1:])):
            return False
        return all(children == before for children, before in self._children) and not has_own_forward(self.parts[0])
