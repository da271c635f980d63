"""Translates torchtune's `optimizer`."""

from typing import Any, NamedTuple

from phalanx.compat.keys import KeyReader
from phalanx.compat.torchtune.model import COMPONENT


class _Optimizer(NamedTuple):
    name: str
    lr: float = 1e-3  # the class's default, as is the decay where it is not torch's
    weight_decay: float | None = None
    state: str | None = None
    is_offloaded: bool = False


_TORCHAO = ("torchao.optim", "torchao.prototype.low_bit_optim")
_OPTIMIZERS = {
    **{f"torch.optim.{name}": _Optimizer(name.lower()) for name in ("AdamW", "Adam", "SGD", "Muon")},
    "torch.optim.Adafactor": _Optimizer("adafactor", lr=1e-2),
    **{  # bitsandbytes' Adam decays as AdamW does
        f"bitsandbytes.optim.{paged}{name}{bits}": _Optimizer("adamw", 1e-3, decay, state, bool(paged))
        for paged in ("", "Paged")
        for name, decay in (("Adam", 0.0), ("AdamW", None))
        for bits, state in (("", None), ("32bit", None), ("8bit", "int8"))
    },
    **{f"{at}.{name}8bit": _Optimizer(name.lower(), state="int8") for at in _TORCHAO for name in ("Adam", "AdamW")},
    **{f"{at}.CPUOffloadOptimizer": _Optimizer("adamw", is_offloaded=True) for at in _TORCHAO},
}
_OWN_KEYS: dict[str, dict[str, type]] = {"sgd": {"momentum": float}, "muon": {"momentum": float}, "adafactor": {}}


def optimizer_keys(keys: KeyReader) -> dict[str, Any]:
    path = f"optimizer.{COMPONENT}"
    advice = "a job has AdamW and Adam, also in 8 bits, SGD, Muon and Adafactor; try optimizer=torch.optim.AdamW"
    found = keys.choose(path, _OPTIMIZERS, _Optimizer("adamw"), advice)
    if found.is_offloaded:
        keys.remarks.append(f"{keys.given[path]} is AdamW with its state in host memory")
    if found.state:
        keys.remarks.append(f"{keys.given[path]} becomes engine.optimizer_state int8, which rounds in its own way")
    own = _OWN_KEYS.get(found.name, {"betas": list, "eps": float})
    job = {f"optimizer.{key}": keys.take(f"optimizer.{key}", kind) for key, kind in own.items()}
    if found.name == "muon":
        job["optimizer.adjust_lr_fn"] = keys.take("optimizer.adjust_lr_fn", str, "original")
        if not keys.take("optimizer.nesterov", bool, True):
            keys.refuse("optimizer.nesterov")
        keys.remarks.append("Muon updates the hidden matrices, and AdamW any other trained weights at the same rate")
    return job | {
        "optimizer.name": found.name,
        "optimizer.lr": keys.take("optimizer.lr", float, found.lr),
        "optimizer.weight_decay": keys.take("optimizer.weight_decay", float, found.weight_decay),
        "engine.optimizer_state": found.state,
        "engine.zero.offload_optimizer": "cpu" if found.is_offloaded else None,
    }
