"""Finds a sample's images, under each of their public spellings, and marks their places in the text."""

import re
from dataclasses import replace
from typing import Any

from phalanx.errors import DataError, counted
from phalanx.finetune.data.columns import with_normalized_names
from phalanx.finetune.data.config import normalize_name
from phalanx.finetune.data.json_values import brief, decoded
from phalanx.finetune.data.messages import IMAGE, Turn
from phalanx.finetune.vision.files import MAX_IMAGES, ImageSource

COLUMNS = ("images", "image")
PLACEHOLDER = "<image>"  # of LLaVA, LLaMA-Factory and ms-swift

_PLACEHOLDER = re.compile(rf"\r?\n?{PLACEHOLDER}\r?\n?")  # the template writes its own line break
_MESSAGE_COLUMNS = ("messages", "conversations", "prompt", "completion")
_PART_TYPES = ("image", "image_url", "input_image", "image_path")
# In the order of preference: `datasets` stores a file's name beside its bytes.
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "image_path", "base64", "source", "data", "value")
_MARKER_PART = {"type": "text", "text": IMAGE}


class ImageReferences:
    """The images of one sample. `cells` has markers in place of the image parts of its messages."""

    def __init__(self, cells: dict[str, Any]) -> None:
        listed = [found for name in COLUMNS if (found := _listed(cells.get(name), f"'{name}'"))]
        if len(listed) > 1:
            raise DataError("it has both 'images' and 'image'; keep one of them")
        self._column = listed[0] if listed else []
        self._parts: list[ImageSource | int] = []  # a number stands for an image of the column
        self.cells = cells | {name: self._marked(cells[name]) for name in _MESSAGE_COLUMNS if name in cells}

    def __len__(self) -> int:
        return len(self._parts or self._column)

    def place(self, turns: list[Turn]) -> tuple[list[Turn], list[ImageSource]]:
        """Returns the turns of `cells` with a marker for each image, and the images in the markers' order."""
        if self._parts:
            wanted = {part for part in self._parts if isinstance(part, int)}
            if wanted != set(range(len(self._column))):
                raise DataError(self._mismatch(f"{counted(len(wanted), 'image part')} without a path or bytes"))
            sources = [self._column[part] if isinstance(part, int) else part for part in self._parts]
        else:
            sources = self._column
            turns = self._at_placeholders(turns) if sources else turns
        if len(sources) > MAX_IMAGES:
            raise DataError(f"it has more images than the limit of {MAX_IMAGES:,}; split the sample")
        misplaced = [turn.role for turn in turns if IMAGE in turn.content and turn.role not in ("user", "tool")]
        if misplaced or sum(turn.content.count(IMAGE) for turn in turns) != len(sources):
            role = next(iter(misplaced), "system")
            raise DataError(f"a message by the {role} holds an image; only a user's message or a tool's result can")
        return turns, sources

    def _at_placeholders(self, turns: list[Turn]) -> list[Turn]:
        """Puts the column's images at their placeholders, or without any at the start of the first question."""
        asking = [index for index, turn in enumerate(turns) if turn.role != "assistant"]
        if count := sum(turns[index].content.count(PLACEHOLDER) for index in asking):
            if count != len(self._column):
                raise DataError(self._mismatch(counted(count, f"{PLACEHOLDER} placeholder")))
            return [
                t if t.role == "assistant" else replace(t, content=_PLACEHOLDER.sub(IMAGE, t.content)) for t in turns
            ]
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise DataError("it has images, and no message by the user to put them in")
        question = replace(turns[first], content=IMAGE * len(self._column) + turns[first].content)
        return [*turns[:first], question, *turns[first + 1 :]]

    def _mismatch(self, places: str) -> str:
        return f"its messages have {places}, and its column of images has {len(self._column)}"

    def _marked(self, cell: Any) -> Any:
        """Returns a cell of messages or of parts with markers. A cell without images stays as it is."""
        may_hold_images = not isinstance(cell, str) or (cell.lstrip().startswith("[") and "image" in cell.lower())
        items, before = decoded(cell) if may_hold_images else None, len(self._parts)
        if not isinstance(items, list):
            return cell
        marked = [self._marked_part(item) if _is_image(item) else self._marked_message(item) for item in items]
        return marked if len(self._parts) > before else cell

    def _marked_message(self, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        fields = with_normalized_names(message)
        key = "value" if fields.get("content") is None and "value" in fields else "content"
        attached = [source for name in COLUMNS for source in _listed(fields.pop(name, None), f"a message's '{name}'")]
        self._parts += attached  # Ollama's spelling
        content = fields.get(key)
        if isinstance(content, list):
            content = [_MARKER_PART] * len(attached) + [self._marked_part(p) if _is_image(p) else p for p in content]
        elif attached:
            content = IMAGE * len(attached) + str("" if content is None else content)
        return fields | {key: content} if key in fields or attached else fields

    def _marked_part(self, part: dict[str, Any]) -> dict[str, Any]:
        fields = with_normalized_names(part)
        if (source := _source(fields)) is not None:
            self._parts.append(source)
        elif str(fields.get("index")).isdecimal():
            self._parts.append(int(str(fields["index"])[:9]))
        else:
            self._parts.append(sum(isinstance(each, int) for each in self._parts))
        return _MARKER_PART


def holds_images(row: dict[str, Any], mapping: dict[str, str]) -> bool:
    """Returns whether a row, as a file has it, names any image. `mapping` is `data.columns`."""
    named = with_normalized_names(row)
    return bool(ImageReferences(named | {ours: named.get(normalize_name(name)) for ours, name in mapping.items()}))


def _is_image(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    fields = {key: value for key, value in with_normalized_names(part).items() if value is not None}
    return str(fields.get("type", "")).strip().lower() in _PART_TYPES or fields.keys() == {"image"}


def _listed(value: Any, name: str) -> list[ImageSource]:
    """Reads a column of one image or of several. A table holds several as JSON."""
    if isinstance(value, str) and re.fullmatch(r"\s*(\[.*\]|\{.*\})\s*", value, re.DOTALL):
        text, value = value, decoded(value)
        if value is None:
            raise DataError(f"{name} should be a path or a JSON list, not {brief(text)}; write lists with json.dumps")
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    sources = list(map(_source, value if isinstance(value, list) else [value]))
    if None in sources:
        raise DataError(f"{name} should hold the paths or the bytes of images, not {brief(value)}")
    return [source for source in sources if source is not None]


def _source(value: Any) -> ImageSource | None:
    if isinstance(value, dict):
        fields = with_normalized_names(value)
        return next((found for key in _SOURCE_KEYS if (found := _source(fields.get(key))) is not None), None)
    if isinstance(value, str):
        return str(value).strip() or None
    return value if isinstance(value, bytes) else None
