"""Describes instructions in words, for errors and records."""

from phalanx.parallel.pipeline.schedule.instructions import (
    Backward,
    Forward,
    Instruction,
    Meet,
    Message,
    Transfer,
    WeightBackward,
)


def describe(item: Instruction | Message) -> str:
    if isinstance(item, Message):
        return f"micro-batch {item.micro_batch} from stage {item.source} to {item.target}"
    if isinstance(item, Transfer):
        halves = (("send", item.send), ("receive", item.receive))
        return " and ".join(f"{verb} of {describe(message)}" for verb, message in halves if message) or "empty transfer"
    if isinstance(item, Meet):
        return f"all-to-alls in {describe(item.work)}"
    name = "weights" if isinstance(item, WeightBackward) else type(item).__name__.lower()  # as records spell it
    if isinstance(item, Forward | Backward | WeightBackward):
        return f"{name} of micro-batch {item.micro_batch} on stage {item.stage}"
    return name
