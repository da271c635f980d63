"""What an open engine is made of. The job and the stand-ins for other engines use it; it is not public."""

from dataclasses import dataclass

from phalanx.assembly import Layers, NewParameters
from phalanx.checkpoint import Saver
from phalanx.conveyor import Conveyor
from phalanx.executor import Executor
from phalanx.loader import Loaders
from phalanx.mesh import Mesh
from phalanx.model_state import ModelState
from phalanx.persistence import Persistence
from phalanx.settlement import Settlement
from phalanx.zero import ShardedModel


@dataclass(frozen=True)
class Parts:
    mesh: Mesh
    layers: Layers
    zero: ShardedModel
    loaders: Loaders
    saver: Saver
    settlement: Settlement
    executor: Executor
    conveyor: Conveyor | None
    state: ModelState
    persistence: Persistence
    new_parameters: NewParameters
    sizes: tuple[int | None, int]  # a micro-batch's rows, and how many to make where that is None
