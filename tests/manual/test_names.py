"""The paths, classes, keys and flags that the manual names exist, and the field's terms lead to their keys."""

import ast
import re
import runpy
import shlex
from collections import defaultdict
from functools import cache

import pytest
import typer
from manual_pages import GUIDE, PAGES, REFERENCE, ROOT, code_spans, commands, files, page_id

from phalanx import Config
from phalanx.cli import app
from phalanx.finetune.config import JobConfig

KEYS = runpy.run_path(str(ROOT / "docs" / "keys.py"))
DEVELOPER_PAGES = [REFERENCE / name for name in ("architecture.md", "extending.md", "testing.md")]
SOURCE_FOLDERS = ("src", "tests", "docs", "examples", "benchmarks", "native", "tools")
# What the manual mentions that looks like a class of ours, and is not.
FOREIGN_NAMES = """
Adafactor Adam AdamW AutoModelForCausalLM AutoModelForImageTextToText AveragedModel CPUOffloadOptimizer CPUOffloadPolicy
ChildFailedError Conv1D CustomReducer DPOTrainer DataLoader DistributedSampler EarlyStopping ForCausalLM
FullModelHFCheckpointer GradScaler ImportError IterableDataset KeyboardInterrupt LRRangeTest Lamb Linear4bit LossWrapper
MixedPrecisionPolicy ModelCheckpoint MultiUseParameterConfig Muon OnDevice OneCycle PagedAdamW PeftModel Pipe
PipelineDriver1F1B PipelineDriverFillDrain PipelineModule PipelineStage PixtralProcessor SFTTrainer Schedule1F1B
ScheduleDualPipeV ScheduleGPipe ScheduleInterleaved1F1B ScheduleInterleavedZeroBubble ScheduleLoopedBFS
ScheduleZBVZeroBubble SplitPoint StochasticWeightAveraging SyntaxError TensorChunkSpec Text TorchFunctionMode Trainer
TrainingArguments WarmupCosineLR WarmupDecayLR WarmupLR WeightAveraging
"""
# The same for dotted keys.
FOREIGN_KEYS = {"optimizer.type", "optimizer.fused", "optimizer.step", "schedule.step", "zero.Init", "log.txt"}
FOREIGN_KEYS |= {"zero.GatheredParameters", "zero.ZeroParamStatus", "zero.register_external_parameter", "optimizer.pt"}
FOREIGN_KEYS |= {"data.columns.images"}  # an entry of a mapping


@cache
def definitions():
    """Maps each class of the project to the names of its members, and "" to its functions and constants."""
    found = defaultdict(set)
    for path in (*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.py")):
        module = ast.parse(path.read_text("utf-8"))
        found[""] |= names_defined_in(module)
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                found[node.name] |= names_defined_in(node)
    return dict(found)


def names_defined_in(scope):
    names = set()
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
    return names


def is_missing(span, is_for_developers):
    """Whether text in backticks looks like a source path or a name from the code, and is none."""
    is_source_file = re.fullmatch(r"[\w./*]+\.(py|toml|sh|cpp|h)", span)
    is_folder = re.fullmatch(r"(\w+/)+", span) and is_for_developers and not span.startswith("build/")
    if is_source_file or is_folder or re.fullmatch(rf"({'|'.join(SOURCE_FOLDERS)})/\S*", span):
        return not any(any(base.glob(span)) for base in (ROOT, ROOT / "src" / "phalanx"))
    if match := re.fullmatch(r"([A-Z][A-Z0-9]*[a-z]\w*)(?:\.(\w+))?(?:\(.*\))?", span):
        name, member = match.groups()
        if name in FOREIGN_NAMES.split():
            return False
        if member:
            return member not in definitions().get(name, ())
        return name not in definitions() and name not in definitions()[""]
    if is_for_developers and (match := re.fullmatch(r"(\w+)\(\)|(test_\w+|_[A-Z_]+)", span)):
        return (match[1] or match[2]) not in definitions()[""]
    return False


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_path_and_class_in_backticks_exists(page):
    spans = set(code_spans(page)) - files(page).keys()
    assert sorted(span for span in spans if is_missing(span, page in DEVELOPER_PAGES)) == []


def test_a_path_or_name_that_is_gone_is_found():
    gone = ["engine/gone.py", "gone/", "tests/gone", "Gone", "Engine.gone", "gone()", "test_gone"]
    present = ["engine/engine.py", "engine/", "tests/manual", "Engine", "Engine.train_step", "pipe_split()"]
    assert [span for span in gone + present if is_missing(span, is_for_developers=True)] == gone


@cache
def known_keys():
    engine = {key.name for key in KEYS["keys_of"](Config)}
    job = {key.name for key in KEYS["keys_of"](JobConfig)} | {f"engine.{name}" for name in engine}
    return {".".join(name.split(".")[:depth]) for name in engine | job for depth in (1, 2, 3)}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_dotted_key_in_backticks_exists(page):
    sections = "|".join({re.escape(key.split(".")[0]) for key in known_keys() if "." in key})
    matches = (re.fullmatch(rf"((?:{sections})(?:\.\w+)+)(?:[:=].*)?", span) for span in code_spans(page))
    attributes = re.findall(r"^phalanx\.Engine\.(\w+)", (ROOT / "tests/manual/surface.txt").read_text("utf-8"), re.M)
    allowed = known_keys() | FOREIGN_KEYS | {f"engine.{name}" for name in (*attributes, "engine")}
    assert {match[1] for match in matches if match} - allowed == set()


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_phalanx_command_has_real_flags_and_keys(page):
    subcommands = typer.main.get_command(app).commands
    for words in (shlex.split(line, comments=True) for line in commands(page)):
        if "phalanx" not in words:
            continue
        name, *arguments = words[words.index("phalanx") + 1 :]
        flags = {flag for parameter in subcommands[name].params for flag in parameter.opts}
        for word in arguments:
            if word.endswith(".py"):  # the rest are the script's
                break
            if word.startswith("--"):
                assert word in flags, words
            elif "=" in word:
                assert word.partition("=")[0] in known_keys(), words


# The fixed parts of the messages that the manual quotes.
QUOTED = [
    "If this is expected to be slow, increase `timeout`, or do it on all ranks at once.",
    ", and nothing has moved for ",
    "innermost last:",
    "A GPU ran out of memory.",
    "Use a smaller micro-batch or shorter sequences, use activation checkpointing, or ",
    "Every figure is an estimate, for one rank and one step.",
    " tokens a step, ",
    "the layout gives the loss and the gradients of plain PyTorch",
    "is the first parameter, from the input onwards, with which the loss differs",
    "failed with exit code ",
    " (often for lack of memory)",
    "stopped at once by a second Ctrl-C",
    " nodes could not ",
    " did not come within ",
    "nothing answered at ",
    "; see its output",
    "trained >",
]


def test_the_messages_that_the_manual_quotes_are_the_codes():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    source = "".join(path.read_text("utf-8") for path in (*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.toml")))
    assert [text for text in QUOTED if text not in manual or text not in source] == []


TERMS = {
    "gradient accumulation": "micro_batch_size",
    "gradient checkpointing": "activation_checkpointing",
    "gradient clipping": "clip_grad_norm",
    "learning rate": "optimizer.lr",
    "learning rate schedule": "schedule.name",
    "warm-up": "schedule.warmup_steps",
    "weight decay": "optimizer.weight_decay",
    "global batch size": "batch_size",
    "sequence length": "data.max_length",
    "sequence packing": "data.packed",
    "mixed precision": "precision",
    "FSDP": "zero.stage",
    "all-gather": "zero.stage",
    "HSDP": "zero.replicas",
    "tensor parallelism": "tensor.size",
    "pipeline parallelism": "pipeline.size",
    "host memory": "zero.offload_optimizer",
    "NCCL's timeout": "timeout",
}


@pytest.mark.parametrize("pages", [[REFERENCE / "config.md"], sorted(GUIDE.iterdir())], ids=["config keys", "guide"])
def test_a_search_for_a_term_of_the_field_finds_its_key(pages):
    """A hit is a table's row or a paragraph that has both the term and the key."""
    text = "\n\n".join(page.read_text("utf-8") for page in pages)
    passages = [" ".join(passage.lower().split()) for passage in re.split(r"\n\n|\n(?=\|)", text)]

    def leads_to_key(term, key):
        hits = (passage for passage in passages if term.lower() in passage)
        return any(re.search(rf"`(engine\.)?{re.escape(key)}[`:]", hit) for hit in hits)

    assert [term for term, key in TERMS.items() if not leads_to_key(term, key)] == []
