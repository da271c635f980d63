"""`phalanx plan`."""

import gc
import json
import sys
from typing import Annotated, Any

import typer

from phalanx.errors import escaped

NOTHING_FITS = 1


def _size(text: str) -> Any:
    return typer.Option(metavar="SIZE", help=text)


def plan(
    context: typer.Context,
    job: Annotated[str, typer.Argument(metavar="JOB.yaml", help="The job's settings.")],
    devices: Annotated[int, typer.Option(min=1, metavar="N", help="GPUs, or CPU ranks, on all nodes.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As for train. The plan keeps what they name.")
    ] = None,
    memory: Annotated[str | None, _size("Of each device, as in 80GB. By default, that of --gpu.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="A preset such as h100 or a100-40, or cpu.")] = None,
    per_host: Annotated[int | None, typer.Option(min=1, metavar="N", help="Devices of a node; by default 8.")] = None,
    host_memory: Annotated[str | None, _size("Of each node; by default, twice that of its GPUs.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the layouts as JSON.")] = False,
) -> None:
    """Rank the layouts that fit, from the model's config alone."""
    from phalanx.cli.jobs import open_job
    from phalanx.compat.keys import leaves
    from phalanx.config.sections import parse_settings
    from phalanx.finetune.config import engine_key
    from phalanx.finetune.planner.hardware import describe_cluster, in_units

    given = overrides or []
    opened = open_job(job, given, devices)
    engine = opened.job.engine
    cluster = describe_cluster(
        devices, gpu or ("cpu" if engine.device == "cpu" else None), memory, per_host, host_memory
    )
    for remark in opened.remarks:
        print(escaped(remark), file=sys.stderr)
    gc.disable()  # the collector would spend seconds on the libraries' objects, and nothing here is large
    context.call_on_close(gc.enable)
    context.call_on_close(gc.freeze)

    from phalanx.cli.library_logs import silence_libraries
    from phalanx.finetune.planner import formatting
    from phalanx.finetune.planner.candidate import KEYS, find_pins
    from phalanx.finetune.planner.estimate import Estimator
    from phalanx.finetune.planner.meta_model import MetaModel, open_config
    from phalanx.finetune.planner.remedies import find_remedies
    from phalanx.finetune.planner.search import Search

    silence_libraries()
    inline = parse_settings("", job, [each for each in given if each.startswith("engine=")], resolve=False)
    pinned = opened.pinned | {key.removeprefix("engine.") for key, _ in leaves(inline)}  # as in engine={zero: ...}
    meta_model = MetaModel(opened.job, open_config(opened.job), has_bf16=cluster.device.has_bf16)
    estimator, pins = Estimator(meta_model, cluster.device), find_pins(engine, pinned)
    search = Search(estimator, cluster, pins, meta_model.length)
    found = search.ranked()
    others = [each for each in given if engine_key(each) not in KEYS]
    pasted = [others + each.layout.overrides(engine, every=opened.is_auto, kept=pins) for each in found]
    remedies = [] if found else list(find_remedies(estimator, cluster, pins, lambda n: open_job(job, given, n).job))
    if as_json:
        layouts = [formatting.as_json(each, engine, changes) for each, changes in zip(found, pasted, strict=True)]
        whole = {"layouts": layouts, "estimated": True, "would_fit": remedies}
        print(json.dumps({**whole, "checkpoint_bytes": meta_model.checkpoint_bytes}, indent=2))
    else:
        print(formatting.heading(meta_model, cluster))
        if found:
            print(*formatting.listing(found, pasted, devices), sep="\n")
    for caveat in formatting.caveats(meta_model, next(iter(found), None)):
        print(caveat, file=sys.stderr)
    if not found:
        least = search.leanest()
        need = f"{in_units(least.total)} a rank"
        if least.host:
            need += f" and {in_units(least.host)} of host memory"
        print(f"phalanx: no layout fits; the leanest needs an estimated {need}", file=sys.stderr)
        lead = (
            "It would fit with any one of:" if remedies else "It needs more memory on both the devices and the nodes."
        )
        print(lead, *remedies, sep="\n  ", file=sys.stderr)
        raise typer.Exit(NOTHING_FITS)
