"""`phalanx plan`."""

import gc
import json
import sys
from typing import Annotated, Any

import typer

from phalanx.wording import escaped

NOTHING_FITS = 1


def _size(text: str) -> Any:
    return typer.Option(metavar="SIZE", help=text)


def plan(
    context: typer.Context,
    job: Annotated[str, typer.Argument(metavar="JOB.yaml", help="The job's settings.")],
    devices: Annotated[int, typer.Option(min=1, metavar="N", help="Cards, or CPU ranks, on all hosts.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As for train. The plan keeps what they name.")
    ] = None,
    memory: Annotated[str | None, _size("Of each device, as in 80GB. By default, that of --gpu.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="A preset such as h100 or a100-40, or cpu.")] = None,
    per_host: Annotated[int | None, typer.Option(min=1, metavar="N", help="Devices of a host; by default 8.")] = None,
    host_memory: Annotated[str | None, _size("Of each host; by default, twice that of its cards.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the layouts as JSON.")] = False,
) -> None:
    """Rank the layouts that fit, from the model's config alone."""
    from phalanx.cli.jobs import open_job
    from phalanx.compat.keys import leaves
    from phalanx.finetune.job import engine_key
    from phalanx.plan.hardware import describe_cluster, in_units
    from phalanx.settings import parse_settings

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

    from phalanx.cli.chatter import quieten
    from phalanx.plan import wording
    from phalanx.plan.candidate import KEYS, find_pins
    from phalanx.plan.estimate import Estimator
    from phalanx.plan.remedies import find_remedies
    from phalanx.plan.search import Search
    from phalanx.plan.subject import Subject, open_config

    quieten()
    inline = parse_settings("", job, [each for each in given if each.startswith("engine=")], resolve=False)
    pinned = opened.pinned | {key.removeprefix("engine.") for key, _ in leaves(inline)}  # as in engine={zero: ...}
    subject = Subject(opened.job, open_config(opened.job.model), has_bf16=cluster.device.has_bf16)
    estimator, pins = Estimator(subject, cluster.device), find_pins(engine, pinned)
    search = Search(estimator, cluster, pins, subject.length)
    found = search.ranked()
    others = [each for each in given if engine_key(each) not in KEYS]
    pasted = [others + each.layout.overrides(engine, every=opened.is_auto, kept=pins) for each in found]
    remedies = [] if found else list(find_remedies(estimator, cluster, pins, lambda n: open_job(job, given, n).job))
    if as_json:
        layouts = [wording.as_json(each, engine, changes) for each, changes in zip(found, pasted, strict=True)]
        print(json.dumps({"layouts": layouts, "estimated": True, "would_fit": remedies}, indent=2))
    else:
        print(wording.heading(subject, cluster), *wording.listing(found, pasted, devices) if found else (), sep="\n")
    for caveat in wording.caveats(subject, next(iter(found), None)):
        print(caveat, file=sys.stderr)
    if not found:
        least = search.leanest()
        need = f"{in_units(least.total)} a rank" + f" and {in_units(least.host)} of its host" * bool(least.host)
        print(f"phalanx: no layout fits; the leanest needs an estimated {need}", file=sys.stderr)
        lead = "It would fit with any one of:" if remedies else "It needs more memory on both devices and hosts."
        print(lead, *remedies, sep="\n  ", file=sys.stderr)
        raise typer.Exit(NOTHING_FITS)
