"""A pipeline's step against `torch.distributed.pipelining`, the simulator's error, and the time to plan.

Usage: python benchmarks/pipelines.py [compiled] [race] [simulator] [planning] [--precision bf16|fp32]
    [--ours SETTING...] [--peer SETTING...] [--rounds N]

The comparison has two CPU ranks and 8 micro-batches of one sequence.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from ranks import on_ranks
from steps import race, set_up

PEER = "torch pipelining"
ROUNDS = 6  # of the simulator, after two to warm up


def compare_with_peer(peer: str, options: argparse.Namespace) -> None:
    names = f"pipeline in {options.precision}", f"{peer} in {options.precision}"
    race(*names, "pipeline", {"on shm": 1.5}, only=options.peer, ours=options.ours, rounds=options.rounds)


def timed_steps(precision: str, schedule: str) -> dict[str, Any]:
    """Returns, on each rank, the seconds of each step, and of each instruction in it."""
    from contenders import WORKLOADS
    from pipeline_contenders import pipeline_engine

    from phalanx.engine.executor import Executor
    from phalanx.parallel.pipeline.runtime.runner import ScheduleRunner

    workload = WORKLOADS["pipeline"]
    engine = pipeline_engine(workload.model(), workload, precision=precision, transport="shm", schedule=schedule)
    steps: list[dict[str, list[float]]] = []

    def timing(owner: type, method: str, key: Callable[..., str]) -> Any:
        plain = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), plain(*args, **kwargs)
            steps[-1][key(*args)].append(time.perf_counter() - start)
            return result

        return mock.patch.object(owner, method, timed)

    with (
        timing(ScheduleRunner, "_compute", lambda _, instruction: f"{type(instruction).__name__} {instruction.stage}"),
        timing(Executor, "_update", lambda *_: "Update"),
        timing(type(engine), "train_step", lambda *_: "step"),
    ):
        for step in range(2 + ROUNDS):
            steps.append(defaultdict(list))
            engine.train_step(*workload.batch(step, 0))
    plan, skips = engine._open_parts().pipeline_runtime.plan, engine._open_parts().pipeline_runtime.dataflow.skips
    return {"steps": steps[2:], "ranks": plan.ranks, "skips": list(skips), "estimate": vars(plan.costs)}


def measure_simulator_error(precision: str) -> None:
    """Each step is simulated from its own instructions' mean times. Transfers and waits are not measured."""
    from phalanx.parallel.pipeline.schedule import SCHEDULES, Costs, StageGraph, pipeline_training, simulate

    print("\nThe simulated time of a step, over the real one")
    for schedule in SCHEDULES:
        first, second = on_ranks(2, timed_steps, precision, schedule)
        graph = StageGraph(tuple(first["ranks"]), frozenset(map(tuple, first["skips"])))
        programs, ratios = pipeline_training(schedule, graph, 8, Costs(**first["estimate"])), []
        for by_rank in zip(first["steps"], second["steps"], strict=True):
            means = {key: statistics.mean(seconds) for found in by_rank for key, seconds in found.items()}
            kinds = ("Forward", "Backward", "WeightBackward")
            by_stage = (tuple(means.get(f"{kind} {stage}", 0) for stage in range(graph.stages)) for kind in kinds)
            costs = Costs(*by_stage, finish=tuple(found["Update"][0] for found in by_rank))
            ratios.append(simulate(programs, costs).time / max(found["step"][0] for found in by_rank))
        ratio, real = statistics.median(ratios), statistics.median(found["step"][0] for found in first["steps"])
        verdict = "met" if abs(ratio - 1) <= 0.1 else "MISSED"
        print(f"{schedule:<42}{ratio:7.2f}x  target within 10% {verdict}  [real {1e3 * real:.0f} ms]", flush=True)


def time_planning() -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from phalanx.config.engine import PipelineConfig
    from phalanx.parallel.pipeline.runtime import plan_pipeline
    from phalanx.parallel.pipeline.schedule import SCHEDULES, Costs, StageGraph, pipeline_training, place_stages, verify

    def report(title: str, work: Callable[[], object], limit: float) -> None:
        start, _ = time.perf_counter(), work()
        seconds = time.perf_counter() - start
        print(f"{title:<58}{seconds:5.2f} s  target {limit:g} s {'met' if seconds < limit else 'MISSED'}", flush=True)

    def build_and_verify(schedule: str) -> None:
        graph = StageGraph(place_stages(schedule, 32, 64) or place_stages(schedule, 64, 64))
        verify(pipeline_training(schedule, graph, 256, Costs(*[(1.0,) * 64] * 3)), graph, 256)

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes))
    print()
    for size in (8, 32):
        config = PipelineConfig(size=size)
        report(f"splitting an 80-layer Llama on meta for {size} ranks", partial(plan_pipeline, model, config, ()), 5)
    for schedule in SCHEDULES:
        report(f"building and verifying 64 x 256, {schedule}", partial(build_and_verify, schedule), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="any of compiled, race, simulator, planning; all by default")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--ours", nargs="+", default=(), help="only these of our settings")
    parser.add_argument("--peer", nargs="+", default=(), help="only these of the peer's settings")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    precision = options.precision
    set_up(in_bf16=precision == "bf16")
    parts = {
        "compiled": partial(compare_with_peer, f"compiled {PEER}", options),
        "race": partial(compare_with_peer, PEER, options),
        "simulator": partial(measure_simulator_error, precision),
        "planning": partial(time_planning),
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part called {', '.join(unknown)}")
    if precision != "bf16":
        print("The comparison's target is for bf16, and this run is in fp32.")
    for part in options.parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
