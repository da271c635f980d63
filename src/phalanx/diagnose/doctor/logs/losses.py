"""Reads the steps, losses and loss scales of a log, and keeps the anomalies from which they did not recover."""

import math
import re
from collections import deque
from statistics import median
from typing import NamedTuple

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.findings import Finding
from phalanx.diagnose.doctor.logs.lines import LogLine, ProcessId
from phalanx.record.divergence import LossWatch, Rise

CUES = ("loss", "Loss", "%|", ", skipped=")

_NUMBER = r"(-?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b))"
_VALUE = rf"""['"]?(?:\s?[:=]\s*|\s+)(?:['"]|tensor\()?{_NUMBER}"""
# Each of these starts with letters, and looks behind only then, which is many times faster.
_LOSS = re.compile(
    rf"oss(?<=[Ll]oss)(?:(?<![\w/.-]....)|(?<=(?:train|total)[_/]....)|(?<=step_....)|(?<=lm_....)){_VALUE}"
)
_OTHER_LOSS = re.compile(
    r"val(?<![a-z]val)(?!u)|eval(?<![a-z]eval)|test(?<![a-z]test)|best |(?:min|max|aux|balancing) l$"
)
_NORM = re.compile(rf'grad[_ ]norm(?:{_VALUE}|": ?null)')
_SCALE = re.compile(rf"loss[_ ]scale{_VALUE}")
_OVERFLOW = re.compile(rf"(?:Attempted loss scale: \S+ reducing|reducing loss scale|setting loss scale) to:? {_NUMBER}")
_SKIPPED = re.compile(r'number of skipped iterations: +[1-9]|"skipped": ?true')
_STEP = re.compile(
    r"""(?:(?<![a-z])(?i:step|iter(?:ation)?|it)s?['"]?[:= #\["]+|^\d+\|(?=\d+\|)|\d\]\s*\[ *(?=\d+/))"""
    r"(\d{1,12})(?!\d|\.[1-9]|\.0\d)(?: ?/ *(\d{1,12}))?"
)
_BAR = re.compile(r"\| *(\d{1,12})/(\d{1,12}) \[")
_ENGINE_STEP = re.compile(r"step=(\d{1,12}), skipped=")  # DeepSpeed's
_EPOCH = re.compile(r"poch\W{0,3}(\d+) ?/ ?(\d+)")
# Phalanx's metrics have null for a loss that is absent, so only a run of bad gradients shows trouble in them.
_NO_LOSS = re.compile(r'"loss": ?null')
_LEFT_OUT = re.compile(r'"left_out": ?true|"trained_tokens": ?0\b')
_RECOVERED = 10  # losses, whose median is back near the old level
_STUCK = 10  # logged steps in a row whose gradient is not finite
_FAR_FROM_ZERO = 0.1  # no loss falls from here to exactly zero by learning
_STABLE = 20  # losses with no overflow between them, at the least scale
_LOW_SCALE, _FALL = 16, 16  # a scale that is divided by the second and ends at the first or below has collapsed
_DEEP_FALL = 256  # so has one that is divided by this after training was under way; at the start it is usual
_STILL_FALLING = 3  # steps since the last overflow


class _LogPosition(NamedTuple):
    line: LogLine
    step: int | None


class _ScaleDecline(NamedTuple):
    """A run of overflows in which the loss scale never rose or held."""

    start: _LogPosition
    top: float
    scale: float
    advances: int  # at the last overflow
    was_under_way: bool


class LossSeries:
    """Follows the loss, the gradient norm and the loss scale through one attempt."""

    def __init__(self, sound_before: int = 0) -> None:
        """The job's guard has cleared the rises in loss that began before step `sound_before`."""
        self._sound_before = sound_before
        self.cleared: list[str] = []
        self.step: int | None = None
        self.advances = 0  # how often the job was seen to move
        self.count = 0  # of losses
        self.is_at_end = False
        self._has_own_steps = False
        self._watch, self._clock = LossWatch(), 0
        self._followed_process: ProcessId | None = None
        self._last: _LogPosition | None = None
        self._possible_starts: dict[int, _LogPosition] = {}
        self._recent: deque[float] = deque(maxlen=_RECOVERED)
        self._rise: tuple[Rise, _LogPosition] | None = None
        self._nan: _LogPosition | None = None
        self._bad_gradient: _LogPosition | None = None
        self._collapse: _LogPosition | None = None
        self._fall: _ScaleDecline | None = None
        self._zero: _LogPosition | None = None
        self._bad_gradients = self._zeros = self._overflows = self._since_overflow = 0
        self.recoveries: list[str] = []

    def read(self, line: LogLine) -> None:
        body = line.body
        bar = _BAR.search(body) if "%|" in body else None
        if bar and body[: bar.start()].partition("%")[0].strip().isdigit():  # one with a title counts something else
            self._move(int(bar[1]))
        if not self._has_own_steps and (engine := _ENGINE_STEP.search(body)):
            self.step, self.advances = int(engine[1]), self.advances + (int(engine[1]) != self.step)
        if "oss" not in body or "train_runtime" in body:
            return
        if overflow := "ing " in body and _OVERFLOW.search(body):
            return self._overflow(_LogPosition(line, self.step), _value(overflow))
        loss, scale = _LOSS.search(body), _SCALE.search(body)
        counter = _STEP.search(body) or bar
        if loss and (_OTHER_LOSS.search(body[: loss.start()].lower()) or not (counter or re.search("[:=]", loss[0]))):
            return
        is_null = not loss and _NO_LOSS.search(body)
        if not (loss or ((scale or is_null) and counter)):
            return
        if counter:
            self._move(int(counter[1]))
            self.is_at_end = counter is not bar and counter[1] == counter[2] and _counts_the_job(counter, body)
        elif "poch" in body:
            self.advances += 1
        place = _LogPosition(line, self.step)
        if '"' in body and _LEFT_OUT.search(body):
            return
        if scale and _SKIPPED.search(body):
            return self._overflow(place, _value(scale))
        self._add_loss(place, _value(loss) if loss else 0.0, is_counted=counter is not None, is_null=bool(is_null))

    def _move(self, step: int) -> None:
        self.advances += step != self.step
        self.step, self._has_own_steps = step, True

    def _overflow(self, place: _LogPosition, scale: float) -> None:
        fall = self._fall
        if not (fall and (scale < fall.scale or (scale == fall.scale and self._is_falling(fall)))):
            fall = _ScaleDecline(place, scale, scale, self.advances, self._since_overflow >= _STABLE)
        self._fall = fall._replace(scale=scale, advances=self.advances)
        self._collapse = (self._collapse or place) if scale <= 1 else None
        self._overflows = self._overflows + 1 if scale <= 1 else 0
        self._since_overflow = 0

    def _is_falling(self, fall: _ScaleDecline) -> bool:
        return self.advances - fall.advances <= _STILL_FALLING and self._since_overflow <= _STILL_FALLING

    def _fall_at_the_end(self) -> _ScaleDecline | None:
        fall = self._fall
        if not (fall and self._is_falling(fall)):
            return None
        is_low = fall.scale <= _LOW_SCALE and fall.top >= fall.scale * _FALL
        return fall if is_low or (fall.was_under_way and fall.top >= fall.scale * _DEEP_FALL) else None

    def _add_loss(self, place: _LogPosition, loss: float, *, is_counted: bool, is_null: bool) -> None:
        if not math.isfinite(loss):
            self._nan = self._nan or place
            return
        norm = _NORM.search(place.line.body)
        if norm and not math.isfinite(_value(norm)):
            self._bad_gradient = self._bad_gradient or place
            # Trainers print a loss that is NaN as zero, or omit it.
            self._bad_gradients += 1 if loss or is_null else _STUCK // 2
        elif loss:
            self._bad_gradient, self._bad_gradients = None, 0
        if not loss:
            if not norm and "{'loss': " in place.line.body and self._recent and self._recent[-1] > _FAR_FROM_ZERO:
                self._zero, self._zeros = self._zero or place, self._zeros + 1
            return
        self._zero, self._zeros = None, 0
        if self._nan and self._nan.line.who == place.line.who and (self._nan.step != place.step or not is_counted):
            self._recover(f"the loss was not finite{_at(self._nan)}")
            self._nan = None
        self._followed_process = self._followed_process if self._last else place.line.who
        last = self._last
        if place.line.who == self._followed_process and not (last and is_counted and last.step == place.step):
            self._follow(place, loss)

    def _follow(self, place: _LogPosition, loss: float) -> None:
        """Feeds a loss to the watch, on a clock that never goes back, since many logs restart steps each epoch."""
        before = self._last.step if self._last else None
        self._clock += max(1, place.step - before) if place.step is not None and before is not None else 1
        self._last, self._since_overflow, self.count = place, self._since_overflow + 1, self.count + 1
        if self._since_overflow >= _STABLE:
            self._collapse = None
        self._recent.append(loss)
        rise = self._watch.add(self._clock, loss)
        if rise and not self._rise:
            self._note_rise(rise, self._possible_starts.get(rise.step, place))
        if self._clock in (doubts := self._watch.doubts):
            self._possible_starts = {clock: self._possible_starts.get(clock, place) for clock in doubts}
        if self._rise and not rise:
            (_, low, high), start = self._rise
            near = low + min((high - low) / 2, max(0.3, abs(low) / 4))
            if loss < near and median(self._recent) < near:
                self._recover(f"the loss rose from {low:.3g} to {high:.3g}{_at(start)}")
                self._rise = None

    def _note_rise(self, rise: Rise, start: _LogPosition) -> None:
        if start.step is None or start.step >= self._sound_before:
            self._rise = rise, start
        elif len(self.cleared) < 3:
            rose = f"the loss rose from {rise.before:.3g} to {rise.after:.3g}{_at(start)}"
            self.cleared.append(f"{rose}, and the guard found the weights sound")

    def _recover(self, anomaly: str) -> None:
        if len(self.recoveries) < 3:
            self.recoveries.append(f"{anomaly}, and recovered")

    def findings(self, *, is_finished: bool) -> list[Finding]:
        """Returns the anomalies that lasted, in the order in which they began."""
        found: list[tuple[_LogPosition, str, str]] = []
        if is_finished and not self._rise and self._last and (late := self._watch.rising()):
            self._note_rise(late, self._possible_starts.get(late.step, self._last))
        if self._rise:
            rise, start = self._rise
            ending = f"It was {self._recent[-1]:.3g} at the end"
            if is_finished:
                ending += ", yet the job finished"
            found.append((start, "divergence", f"The loss rose from {rise.before:.3g} to {rise.after:.3g}. {ending}."))
        has_collapsed = self._collapse is not None and self._overflows > (1 if is_finished else 0)
        if self._collapse and has_collapsed:
            found.append((self._collapse, "loss_scale_collapse", "The loss scale fell to 1 or less, and stayed there."))
        elif fall := self._fall_at_the_end():
            has_collapsed = True
            says = (
                f"The loss scale fell from {fall.top:g} to {fall.scale:g}, and gradients still overflowed at the end."
            )
            found.append((fall.start, "loss_scale_collapse", says))
        if self._nan:
            found.append((self._nan, "nan_loss", "The loss stopped being finite, and did not recover."))
        elif self._bad_gradient and self._bad_gradients >= _STUCK and not has_collapsed:
            found.append((self._bad_gradient, "nan_loss", "The gradient stopped being finite, and did not recover."))
        elif self._zero and self._zeros >= _STUCK and not has_collapsed:
            says = "The loss dropped to exactly 0 and stayed there, which is how the Trainer prints one that is NaN."
            found.append((self._zero, "nan_loss", says))
        found.sort(key=lambda each: each[0].line.number)
        last = (self._last.line.evidence,) if self._last else ()
        return [
            Finding(kind, (), at.step, says, ADVICE[kind], (at.line.evidence, *(last if kind == "divergence" else ())))
            for at, kind, says in found
        ]


def _counts_the_job(counter: re.Match[str], body: str) -> bool:
    """Returns whether a step counter covers the whole job, and not only one epoch."""
    epoch = _EPOCH.search(body)
    return "poch" not in body[: counter.start()] and "]" not in counter[0] and not (epoch and epoch[1] != epoch[2])


def _value(match: re.Match[str]) -> float:
    return float(match[1] or "nan")


def _at(place: _LogPosition) -> str:
    return f" at line {place.line.number}" if place.step is None else f" at step {place.step}"
