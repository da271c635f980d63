"""Encodes samples with images: each is decoded once to check it, and only its tokens and its place are kept."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from phalanx.errors import DataError
from phalanx.finetune.data.config import FORMATS, UNTEMPLATED_FORMATS, DataConfig
from phalanx.finetune.data.examples import Cells, Draft, ExampleReader
from phalanx.finetune.data.formats import as_document
from phalanx.finetune.data.messages import IMAGE, Turn
from phalanx.finetune.data.tokens import Example, RenderedText
from phalanx.finetune.vision.files import (
    MAX_EMBEDDED_BYTES,
    ImageFiles,
    ImageSource,
    StoredImage,
    pack_images,
    unpack_images,
)
from phalanx.finetune.vision.processor import FILES, Processor
from phalanx.finetune.vision.references import COLUMNS, PLACEHOLDER, ImageReferences
from phalanx.record import recorder

# These keys of the cells pass values from one step to the next. No column is named so.
_REFERENCES, _FOLDER, _ATTACHMENT = " references", " folder", " attachment"
_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)s?([_ ]?(path|file|filename|url|bytes)s?)?|file_?name|jpg|png")
_IMAGE_CHARACTERS = 1 << 14
_NO_IMAGE = f"kept with {PLACEHOLDER} as text, for having no image"


class ImageReader(ExampleReader):
    formats = {  # noqa: RUF012
        name: each if name in UNTEMPLATED_FORMATS else each._replace(optional=(*each.optional, *COLUMNS))
        for name, each in FORMATS.items()
    }

    def __init__(
        self, data: DataConfig, tokenizer: Any, max_length: int, *, processor: Processor, files: ImageFiles
    ) -> None:
        super().__init__(data, tokenizer, max_length)
        self._processor, self._files = processor, files

    def read(self, row: dict[str, Any], place: str) -> Cells | None:
        cells = super().read(row, place)
        if cells is None or self.format in UNTEMPLATED_FORMATS:
            return cells
        folder = self._files.folder_of(getattr(place, "file", None))
        return cells | {_REFERENCES: ImageReferences(cells), _FOLDER: folder}

    def size_of(self, cells: Any) -> int:
        """Counts an image as much text, so that the workers share the decoding."""
        images = len(cells[_REFERENCES]) if cells and _REFERENCES in cells else 0
        return super().size_of(cells) + images * _IMAGE_CHARACTERS

    def draft(self, cells: Cells) -> Draft:
        if self.format in UNTEMPLATED_FORMATS:
            return super().draft(cells)
        references = cells[_REFERENCES]
        document = as_document(references.cells, self.format, self.data)
        assert not isinstance(document, str)
        turns, sources = references.place(document)
        if not sources:
            draft = self.draft_document(turns, cells)
            lacks_one = any(PLACEHOLDER in turn.content for turn in turns if turn.role == "user")
            return draft._replace(remarks=(*draft.remarks, _NO_IMAGE)) if lacks_one else draft
        _ = self._processor.probe_prompt
        if any(self._processor.token in turn.content for turn in turns):
            raise DataError(f"its text holds {self._processor.token}, which is the model's own token for an image")
        images, replacements = self._open(sources, cells[_FOLDER])
        cells[_ATTACHMENT] = pack_images(images)
        draft = self.draft_document(turns, cells)
        texts = [self._expanded(text, replacements) for text in draft.texts]
        if any(turn.trained for turn in turns) and texts and max(count for _, count in texts) < _images_in_use(turns):
            raise DataError(f"the chat template of {self._processor.name} leaves out an image; use one that writes it")
        return draft._replace(texts=[text for text, _ in texts])

    def assemble(self, examples: list[Example], cells: Cells) -> tuple[list[Example], list[str]]:
        token_id, attachment = self._processor.token_id, cells.get(_ATTACHMENT, b"")
        if not attachment and any((each.ids == token_id).any() for each in cells.get("documents", examples)):
            token = self.tokenizer.convert_ids_to_tokens(token_id)
            raise DataError(f"it holds {token}, the model's token for an image, and has no image")
        return super().assemble([replace(example, attachment=attachment) for example in examples], cells)

    def cut(self, example: Example, length: int) -> Example:
        """Ends after a trained token, and so never inside an image."""
        if example.attachment:
            length = int(np.flatnonzero(example.trained[:length])[-1]) + 1
        return super().cut(example, length)

    def remarks(self, more: str) -> list[str]:
        names = sorted(filter(_IMAGE_COLUMN.fullmatch, self._columns.unused()))
        advice = "warning: the column '{0}' is not read; if it holds the samples' images, set data.columns.images={0}"
        return [*super().remarks(more), *map(advice.format, () if self.format in UNTEMPLATED_FORMATS else names)]

    def cache_key(self) -> Any:
        paths = [self._processor.folder / name for name in (*FILES, "config.json")]
        return [self._processor.settings, [path.is_file() and zlib.crc32(path.read_bytes()) for path in paths]]

    def is_current(self, examples: Iterable[Example]) -> bool:
        try:
            for example in examples:
                recorder.progress()
                for image in unpack_images(example.attachment):
                    self._files.content_of(image)
        except DataError:
            return False
        return True

    def _open(self, sources: Sequence[ImageSource], folder: str) -> tuple[list[StoredImage], list[str]]:
        """Returns what is stored of each image, and its text. Only one is decoded at a time."""
        images, replacements = [], []
        for source in sources:
            recorder.progress()
            stored, image = self._files.open(source, folder)
            images.append(stored)
            replacements.append(self._processor.text_of(image))
            if sum(len(each.content) for each in images) > MAX_EMBEDDED_BYTES:
                raise DataError(f"its images are larger than the limit of {MAX_EMBEDDED_BYTES / 1e9:g} GB; give paths")
        return images, replacements

    def _expanded(self, draft: RenderedText, replacements: Sequence[str]) -> tuple[RenderedText, int]:
        """Puts the first images' texts in their places, where they are not trained, and counts them."""
        token = self._processor.token
        found = list(re.finditer(f"{re.escape(token)}|{IMAGE}", draft.text))  # without a template the marker is left
        if len(found) > len(replacements):
            raise DataError(f"the chat template of {self._processor.name} writes {token} more often than once an image")
        starts, stops = [0, *(each.end() for each in found)], [*(each.start() for each in found), len(draft.text)]
        text, spans = "", []
        for start, stop, replacement in zip(starts, stops, [*replacements[: len(found)], ""], strict=True):
            shift = len(text) - start
            inside = ((max(first, start), min(last, stop)) for first, last in draft.spans)
            spans += [(first + shift, last + shift) for first, last in inside if first < last]
            text += draft.text[start:stop] + replacement
        return draft._replace(text=text, spans=spans), len(found)


def _images_in_use(turns: Sequence[Turn]) -> int:
    """Counts the images before the last answer that is trained."""
    last = max(index for index, turn in enumerate(turns) if turn.trained)
    return sum(turn.content.count(IMAGE) for turn in turns[:last])
