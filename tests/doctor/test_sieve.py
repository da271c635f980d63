import io
import random

import pytest

from phalanx.diagnose.doctor.inputs import Source
from phalanx.diagnose.doctor.logs.prefilter import Sieve


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_what_a_search_of_each_line_finds(seed, monkeypatch):
    dice = random.Random(seed)
    monkeypatch.setattr("phalanx.diagnose.doctor.inputs.BLOCK", dice.randrange(8, 400))

    def word(most):
        return "".join(dice.choices("ghijKL:%a1 ", k=dice.randrange(most))) + dice.choice("mN|")

    cues = sorted({word(most) for most in range(2, 30)})
    lines = [word(9) + dice.choice(["", "", dice.choice(cues)]) + word(9) for _ in range(300)]
    expected = {number: found for number, line in enumerate(lines, 1) if (found := {c for c in cues if c in line})}
    read = Sieve(cues, lambda _: False).lines(Source("job.log", io.BytesIO("\n".join(lines).encode())))
    assert expected and {number: set(found) for number, _, found in read if found} == expected
