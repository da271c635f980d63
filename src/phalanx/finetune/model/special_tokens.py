"""The tokens that end an answer, and the added tokens that a model has yet to learn."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.checkpoint.safetensors_writer import RUN_BYTES
from phalanx.errors import DataError
from phalanx.finetune.data.corpus import Corpus
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.tokens import Encoder
from phalanx.finetune.data.tools import PROBE_CALL, probe_tool
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.base_files import open_files
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.record import recorder

_ALIKE = 0.05  # two embeddings are as good as one within this share of the usual distance from their mean


@dataclass(frozen=True)
class SpecialTokens:
    """The ids of the tokenizer's added tokens that the data holds."""

    used: list[int]  # in the training samples
    trained: list[int]  # as labels
    ends: list[int]  # the trained ones that end an answer, a tool call or a document


def find_special_tokens(tokenizer: Any, corpus: Corpus, group: JobGroup) -> SpecialTokens:
    """Scans the training samples, of which each rank takes a part. Collective."""
    added = {*tokenizer.added_tokens_decoder, tokenizer.eos_token_id}
    is_used, is_trained = np.zeros((2, corpus.contents.highest + 1), bool)
    for index in range(group.rank, len(corpus.train), group.size):
        sample = corpus.train[index]
        is_used[sample.ids] = is_trained[sample.ids[sample.trained]] = True
        recorder.progress()
    own = [sorted(added.intersection(np.flatnonzero(mask).tolist())) for mask in (is_used, is_trained)]
    by_rank = group.exchange(own, "the data's special tokens")
    used, trained = (sorted(set().union(*lists)) for lists in zip(*by_rank, strict=True))
    return SpecialTokens(used, trained, [token for token in end_tokens(tokenizer) if token in trained])


def end_tokens(tokenizer: Any) -> list[int]:
    """Returns the tokens that end a conversation. One that closes only earlier turns may occur inside an answer."""
    ends = [tokenizer.eos_token_id]
    encoder = Encoder(tokenizer, "messages", train_on_prompt=False)
    call = Turn("assistant", "", trained=True, calls=(PROBE_CALL,))
    for answer, tools in ((Turn("assistant", "b", trained=True), []), (call, [probe_tool(PROBE_CALL.name)])):
        for opening in ([], [Turn("system", "a")]):
            with suppress(DataError):  # there is no template, or it refuses such a conversation
                [sample] = encoder.tokenize([encoder.draft([*opening, Turn("user", "a"), answer], tools)])
                ends += sample.ids[sample.trained][-1:].tolist()
    return list(dict.fromkeys(ends))


def untrained_tokens(model: Any, source: ModelSource, tokens: SpecialTokens) -> list[int]:
    """Returns the data's special tokens that the model was not trained on, as far as its files tell."""
    tokenizer, text_config = source.tokenizer, source.config.get_text_config()
    declared = {*source.stop_tokens, *tokenizer.convert_tokens_to_ids(list(tokenizer.special_tokens_map.values()))}
    declared |= {getattr(text_config, key, None) for key in ("bos_token_id", "pad_token_id")}
    knows_template = declared.issuperset(tokens.ends)  # a base model may ship a template that it was never trained on
    template, untrained = str(tokenizer.chat_template or ""), set()
    for token in set(tokens.used) - declared:
        text = tokenizer.convert_ids_to_tokens(token)
        if token in tokens.ends or text in template:
            is_new = not knows_template
        else:
            is_new = token >= tokenizer.vocab_size and not text.isspace()
        if is_new:
            untrained.add(token)
    files, embedding, head = open_files(model, source), model.get_input_embeddings(), model.get_output_embeddings()
    inputs = set(tokens.used) - {getattr(embedding, "padding_idx", None)}
    for layer, candidates in ((embedding, inputs), (head, set(tokens.trained))):
        if layer is not None and files.holds(layer.weight) and (left := sorted(candidates - untrained)):
            untrained.update(_indistinct(files, layer.weight, left))
    return sorted(untrained)


def _indistinct(files: Pretrained, table: Tensor, tokens: list[int]) -> list[int]:
    """Returns the tokens whose embedding is zero, the mean of all, or another token's, as untrained ones are."""
    embeddings = torch.cat([files.read(table, (slice(token, token + 1),)) for token in tokens]).float()
    nearest, total, squares = embeddings.norm(dim=1), torch.zeros(table.shape[1]), 0.0
    size = max(RUN_BYTES // (4 * table.shape[1]), 1)
    for start in range(0, len(table), size):
        chunk = files.read(table, (slice(start, start + size),)).float()
        is_itself = torch.tensor(tokens)[:, None] == torch.arange(start, start + len(chunk))
        nearest = nearest.minimum(torch.cdist(embeddings, chunk).masked_fill(is_itself, torch.inf).amin(dim=1))
        total, squares = total + chunk.sum(dim=0), squares + chunk.square().sum().item()
    mean = total / len(table)
    spread = (squares / len(table) - mean.square().sum()).sqrt()
    nearest = nearest.minimum((embeddings - mean).norm(dim=1))
    return [token for token, distance in zip(tokens, nearest, strict=True) if distance < _ALIKE * spread]
