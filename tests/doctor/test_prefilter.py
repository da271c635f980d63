import io
import random

import pytest

from phalanx.diagnose.doctor.inputs import InputStream
from phalanx.diagnose.doctor.logs.prefilter import Prefilter


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_what_a_search_of_each_line_finds(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("phalanx.diagnose.doctor.inputs.BLOCK", rng.randrange(8, 400))

    def word(most):
        return "".join(rng.choices("ghijKL:%a1 ", k=rng.randrange(most))) + rng.choice("mN|")

    cues = sorted({word(most) for most in range(2, 30)})
    lines = [word(9) + rng.choice(["", "", rng.choice(cues)]) + word(9) for _ in range(300)]
    expected = {number: found for number, line in enumerate(lines, 1) if (found := {c for c in cues if c in line})}
    read = Prefilter(cues, lambda _: False).lines(InputStream("job.log", io.BytesIO("\n".join(lines).encode())))
    assert expected and {number: set(found) for number, _, found in read if found} == expected


@pytest.mark.parametrize("offset", range(20))
def test_a_cue_is_found_across_the_windows_of_a_long_line(offset, monkeypatch):
    monkeypatch.setattr("phalanx.diagnose.doctor.logs.prefilter._WINDOW", 8)
    stream = InputStream("job.log", io.BytesIO(b"x" * offset + b"out of memory" + b"x" * 9))
    [(_, _, found)] = Prefilter(["out of memory", "memory", "disk"], lambda _: False).lines(stream)
    assert sorted(found) == ["memory", "out of memory"]
