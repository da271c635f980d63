"""Translates a DeepSpeed config to the keys of a job. A key that is "auto" is left to the job."""

from collections.abc import Mapping
from typing import Any

from phalanx.compat.deepspeed_config import BATCH_KEYS, batch_numbers, check_batch, engine_section, finish, open_keys
from phalanx.compat.keys import KeyReader, leaves, without_nulls
from phalanx.errors import counted

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_LR, _MUON_LR = "optimizer.lr", "optimizer.muon_lr"
_OF_ADAM = {"betas": list, "eps": float}
_OPTIMIZER_KEYS: dict[str, dict[str, type]] = {  # besides the learning rate and weight decay
    **dict.fromkeys(("adam", "adamw"), _OF_ADAM),
    "sgd": {"momentum": float},
    "muon": {**_OF_ADAM, "momentum": float},
    "lamb": {**_OF_ADAM, "bias_correction": bool, "min_coeff": float, "max_coeff": float},
    "adafactor": {},
}
_MUON_DEFAULTS = {"betas": [0.9, 0.95], "eps": 1e-10}
_ENGINE_DEFAULTS = {"gradient_clipping": 1.0, "zero_optimization.stage": 3}  # a job's defaults


class JobKeys:
    """The job's keys that a DeepSpeed config sets.

    `values` has them by dotted key. `origins` names the file's key for each one that the file states. The others are
    DeepSpeed's defaults, which give way to the keys that the job states (`job`). `job_defaults` serves where neither
    has a value. Without `ranks`, the batch size is that of one tensor group.
    """

    def __init__(
        self, values: Mapping[str, Any], job: Mapping[str, Any], job_defaults: Mapping[str, Any], ranks: int | None
    ) -> None:
        keys, autos = open_keys(values)
        self._keys, self._autos = keys, autos
        self._job, self._job_defaults = job, job_defaults
        self.origins: dict[str, str] = {}
        self.depends_on_ranks = False
        keys.given |= {path: value for path, value in _ENGINE_DEFAULTS.items() if path in autos}
        engine = engine_section(keys, may_be_fp16="fp16.enabled" in autos)
        is_open = "bf16.enabled" in autos or ("fp16.enabled" in autos and "bf16.enabled" not in keys.given)
        if is_open and engine["precision"] == "fp32":
            engine["precision"] = "auto"
        self.values = dict(leaves(engine, "engine."))
        self._batch(ranks, keys.check_engine(engine).tensor.size)
        self._take("data.drop_last", "dataloader_drop_last", bool)
        self._optimizer()
        self._scheduler()
        if loggers := [name for name in ("tensorboard", "wandb") if keys.take(f"{name}.enabled", bool)]:
            self.values["log.to"] = loggers
        taken = {*keys.defaults, *_ENGINE_DEFAULTS}
        if left := [path for path in autos if path in taken or not path.startswith(("zero", "amp"))]:
            keys.remarks.append(f'the job\'s own settings stand for "auto" in {", ".join(left)}')
        self.remarks = finish(keys)

    def _take(self, key: str, path: str, kind: type, default: Any = None) -> Any:
        if (value := self._keys.take(path, kind)) is not None:
            self._state(key, value, path)
        elif default is not None and path not in self._autos:
            self.values[key] = default
        return self.values.get(key)

    def _state(self, key: str, value: Any, *paths: str) -> None:
        self.values[key] = value
        self.origins[key] = " and ".join(f"{path} {self._keys.given[path]}" for path in paths)

    def _settled(self, key: str) -> Any:
        """Returns the number that the job will have. One of the wrong type is for the job to refuse."""
        if key not in self.origins:
            own = self._job.get(key)
            self.values[key] = own if isinstance(own, int | float) else self.values.get(key, self._job_defaults[key])
        return self.values[key]

    def _batch(self, ranks: int | None, tensor_size: int) -> None:
        keys, world = self._keys, max(ranks or tensor_size, tensor_size)
        data_size = world // tensor_size
        total, micro, steps = batch_numbers(keys)
        if total and micro and steps and ranks:
            check_batch(keys, total, micro, steps, world)
        if total:
            self._state("batch_size", max(total // tensor_size, 1), BATCH_KEYS[0])
            if tensor_size > 1:
                keys.remarks.append(
                    f"a tensor group's {tensor_size} ranks share their samples, and {BATCH_KEYS[0]} counts each"
                )
        elif (micro and steps) or ((micro or steps) and "batch_size" not in self._job):
            shares = (steps or 1) * data_size
            stated = [key for key, number in zip(BATCH_KEYS[1:], (micro, steps), strict=True) if number]
            self._state("batch_size", shares * (micro or -(-self._job_defaults["batch_size"] // shares)), *stated)
            self.origins["batch_size"] += f" on {counted(data_size, 'data rank')}"
            keys.remarks.append(f"an update has {self.values['batch_size']} sequences: {self.origins['batch_size']}")
            self.depends_on_ranks = True
        if steps and not micro:
            total = self._settled("batch_size")
            micro = -(-total // (steps * data_size))
            keys.remarks.append(
                f"{BATCH_KEYS[2]} {steps} on {counted(data_size, 'data rank')} makes micro-batches of {micro}"
            )
        if micro:
            self.values["engine.micro_batch_size"] = micro

    def _optimizer(self) -> None:
        keys, names = self._keys, {name: name for name in _OPTIMIZER_KEYS}
        if not (name := _chosen(keys, "optimizer", names, "Adam, AdamW, SGD, Muon, Lamb and Adafactor")):
            return
        is_adam = name in ("adam", "adamw")
        if is_adam and keys.take("optimizer.params.adam_w_mode", bool, True) and name == "adam":
            name = "adamw"
            keys.remarks.append("optimizer.type Adam is AdamW, as in DeepSpeed, unless adam_w_mode is false")
        self._state("optimizer.name", name, "optimizer.type")
        is_torch_adam = is_adam and keys.take("optimizer.params.torch_adam", bool)
        self._take(_LR, "optimizer.params.lr", float, {"muon": 3e-4, "adafactor": 1e-2}.get(name, 1e-3))
        self._take("optimizer.weight_decay", "optimizer.params.weight_decay", float, None if is_torch_adam else 0.0)
        for key, kind in _OPTIMIZER_KEYS[name].items():
            default = _MUON_DEFAULTS.get(key) if name == "muon" else None
            self._take(f"optimizer.{key}", f"optimizer.params.{key}", kind, default)
        if name == "muon":
            self._muon_learning_rates()
        for key, usual in {"bias_correction": 1, "amsgrad": 0, "nesterov": 0}.items():
            if key not in _OPTIMIZER_KEYS[name] and keys.take(f"optimizer.params.{key}", bool, usual) != usual:
                keys.refuse(f"optimizer.params.{key}")
        keys.ignore(*(f"optimizer.params.{key}" for key in ("fused", "foreach", "set_grad_none", "ns_method")))

    def _muon_learning_rates(self) -> None:
        """Without learning rates of their own, Muon and AdamW both take `lr`, or else their defaults."""
        keys = self._keys
        shared = keys.given.get("optimizer.params.lr")
        self._take(_LR, "optimizer.params.adam_lr", float)
        is_left_to_job = "optimizer.params.lr" in self._autos or (shared is None and _LR in self._job)
        default = None if is_left_to_job else shared or 0.02
        self._take(_MUON_LR, "optimizer.params.muon_lr", float, None if default == self.values.get(_LR) else default)
        self.values["optimizer.adjust_lr_fn"] = "original"
        keys.ignore("optimizer.params.torch_adam")

    def _scheduler(self) -> None:
        keys, params = self._keys, "scheduler.params."
        if not (name := _chosen(keys, "scheduler", _SCHEDULES, ", ".join(_SCHEDULES))):
            if _LR in self.origins and "schedule.warmup_steps" not in self._job:
                self.values["schedule.warmup_steps"] = 0
                keys.remarks.append("with a learning rate and no scheduler there is no warm-up, as in DeepSpeed")
            return
        self._state("schedule.name", name, "scheduler.type")
        self._take("schedule.warmup_steps", f"{params}warmup_num_steps", int, 1000)
        kinds = {kind: f"deepspeed_{kind}" for kind in ("log", "linear")}
        self.values["schedule.warmup_type"] = "deepspeed_log"
        if kind := keys.choose(f"{params}warmup_type", kinds):
            self._state("schedule.warmup_type", kind, f"{params}warmup_type")
        else:
            keys.remarks.append("the warm-up is logarithmic, as in DeepSpeed, unless warmup_type is linear")
        if keys.given.get(f"{params}last_batch_iteration") == -1:
            keys.ignore(f"{params}last_batch_iteration")
        if name != "constant":
            self._take("schedule.total_steps", f"{params}total_num_steps", int)
        if name == "cosine":
            self._take("schedule.start_factor", f"{params}warmup_min_ratio", float)
            self._take("schedule.end_factor", f"{params}cos_min_ratio", float, 1e-4)
            return
        before = self.values.get(_LR) if _LR in self.origins else None
        peak = self._take(_LR, f"{params}warmup_max_lr", float, 1e-3 if name == "linear" else None)
        if (name == "linear" or keys.given.get(f"{params}warmup_max_lr")) and self.values.pop(_MUON_LR, None):
            self.origins.pop(_MUON_LR, None)
            keys.remarks.append("warmup_max_lr is the rate of Muon's matrices too, as in DeepSpeed")
        if before not in (None, peak):
            keys.remarks.append(f"warmup_max_lr {peak} takes the place of optimizer.params.lr, as in DeepSpeed")
            self.origins[_LR] = f"{params}warmup_max_lr {peak}"
        elif peak is not None and _LR not in {*self.origins, *self._job} and name == "linear":
            keys.remarks.append(f"without warmup_max_lr the learning rate peaks at {peak}, as in DeepSpeed")
        if low := keys.take(f"{params}warmup_min_lr", float):
            for key in ("start_factor", "end_factor") if name == "linear" else ("start_factor",):
                self._state(f"schedule.{key}", low / (self._settled(_LR) or 1), f"{params}warmup_min_lr")


def _chosen(keys: KeyReader, section: str, names: Mapping[str, str], listed: str) -> str | None:
    """Returns our name for a section's type. If the type is refused, its parameters are not reported too."""
    name = keys.choose(f"{section}.type", names, advice=f"a job has {listed}")
    if name:
        return name
    if keys.given.get(f"{section}.type") is not None:
        keys.take_section(f"{section}.params")
    elif any(path.startswith(f"{section}.params.") for path in without_nulls(keys.given)):
        keys.take_section(f"{section}.params")
        keys.complain(f"{section}.params needs {section}.type")
    return None
