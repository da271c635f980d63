"""Dynamic loss scaling: the largest power of two at which fp16 gradients rarely overflow."""

from phalanx.config.engine import LossScaleConfig


class LossScale:
    """Without `settings` the scale stays 1."""

    def __init__(self, settings: LossScaleConfig | None) -> None:
        self._settings = settings
        self.value = settings.initial if settings else 1.0
        self._clean_steps = self._overflows = 0  # since the last overflow, and since the scale last grew

    def note_update(self) -> None:
        self._clean_steps += 1
        if self._settings and self._clean_steps >= self._settings.window:
            self.value, self._clean_steps, self._overflows = min(2 * self.value, 2.0**64), 0, 0

    def note_overflow(self) -> str:
        """Counts an overflow, which may lower the scale, and returns words for the warning."""
        if not self._settings:
            return ""
        before, self._clean_steps = self.value, 0
        self._overflows += 1
        if self._overflows >= self._settings.hysteresis:
            self.value = max(before / 2, self._settings.minimum)
        if before <= self._settings.minimum:
            return f" even at the smallest loss scale, {before:g}; the model overflows fp16, so try bf16"
        return f" at loss scale {before:g}" + (f", which falls to {self.value:g}" if self.value < before else "")

    def state(self) -> list[float] | None:
        return [self.value, self._clean_steps, self._overflows] if self._settings else None

    def restore(self, state: list[float] | None) -> None:
        if self._settings and state:
            self.value = max(state[0], self._settings.minimum)
            self._clean_steps, self._overflows = int(state[1]), int(state[2])
