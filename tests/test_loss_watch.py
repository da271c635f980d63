"""The watch for a lasting rise, on a real divergence, on real healthy runs, and on seeded series of many shapes."""

import dataclasses
import json
import math
import random
import re
from pathlib import Path

import pytest

from phalanx.record.divergence import LASTING, LossWatch

INCIDENT = Path(__file__).parents[2] / "shared/incidents/finetune-diverged.log"
RUNS = json.loads((Path(__file__).parent / "fixtures/healthy_losses.json").read_text())["runs"]
SEEDS = range(200)


def rises(losses, every=1):
    """By the step at which each was reported."""
    watch = LossWatch()
    return {n * every: rise for n, loss in enumerate(losses, 1) if (rise := watch.add(n * every, loss))}


def healthy(rng, length=300):
    """It falls to a floor that may be negative, zero or large, with skewed noise."""
    floor, fall, noise = rng.choice([-40, -1, 0, 0.001, 1, 3, 500]), rng.uniform(0.1, 8), rng.uniform(0.01, 0.3)
    pace = rng.uniform(3, 20)
    return [floor + (0.05 + fall * math.exp(-n / pace)) * rng.lognormvariate(0, noise) for n in range(length)]


def ruined(rng, losses, at):
    """From the loss numbered `at`, counted from 1."""
    height = 4 + 2 * abs(losses[-1])
    return losses[: at - 1] + [loss + height * rng.uniform(0.8, 1.5) for loss in losses[at - 1 :]]


@pytest.mark.skipif(not INCIDENT.exists(), reason="needs ../shared")
def test_the_real_divergence_is_flagged_by_step_80_and_not_before_it_began():
    by_step = {int(step): float(loss) for step, loss in re.findall(r"\|(\d+)\|Loss: ([\d.]+)", INCIDENT.read_text())}
    losses = [by_step[step] for step in range(1, 777)]
    (reported, rise), *_ = rises(losses).items()
    assert 66 <= rise.step <= 75 and rise.step < reported <= 80
    assert rise.before == pytest.approx(1.1, abs=0.05) and rise.after > 3
    assert [rise.step for rise in rises(losses[9::10], every=10).values()] == [70]


@pytest.mark.parametrize("name", ["chat, batch 1", "instructions, batch 1, unshuffled", "instructions, batch 2"])
def test_real_runs_at_small_batch_sizes_are_quiet_from_any_step_and_flagged_if_ruined(name):
    losses = RUNS[name]["losses"]
    assert [start for start in range(len(losses)) if rises(losses[start:])] == []
    assert rises(losses, every=100) == {}
    for at in range(20, len(losses), 10):
        [rise] = rises(losses[:at] + [loss + 8 for loss in losses[-LASTING:]]).values()
        assert at - LASTING < rise.step <= at + 1


def test_the_losses_alone_cannot_tell_harder_samples_from_a_divergence():
    assert [rise.step for rise in rises(RUNS["easy, then hard"]["losses"]).values()] == [23]


@pytest.mark.parametrize("every", [1, 100])
def test_spikes_are_no_rise(every):
    for rng in map(random.Random, SEEDS):
        losses = healthy(rng)
        for start in range(rng.randrange(1, 30), 290, 25):
            for index in range(start, start + rng.randint(1, 8 if every == 1 else 3)):
                losses[index] += 10 ** rng.uniform(0, 6)
        assert rises(losses, every) == {}


@pytest.mark.parametrize("every", [1, 100])
def test_a_lasting_rise_is_reported_once_and_soon_with_its_start(every):
    for rng in map(random.Random, SEEDS):
        at = rng.randrange(100, 250)
        losses = ruined(rng, sound := healthy(rng), at)
        [(reported, rise)] = rises(losses, every).items()
        assert (at - 5) * every <= rise.step <= at * every < reported < (at + LASTING) * every
        assert min(sound) <= rise.before <= max(sound[at - 30 :]) and rise.after >= min(losses[at - 1 :])


def test_a_run_that_is_ruined_by_its_first_update_is_flagged():
    assert rises([2.0] + [11.0] * 20) == {11: (2, 2.0, 11.0)}


def test_a_loss_near_zero_may_grow_a_hundredfold():
    assert rises([0.002] * 100 + [0.2] * 1000) == {}


def test_a_creep_is_flagged_at_a_step_that_was_in_doubt_ever_since():
    for rng in map(random.Random, range(20)):
        watch, slope, doubted = LossWatch(), 10 ** rng.uniform(-3, -1), set()
        for step in range(1, 6000):
            if rise := watch.add(step, 2 + slope * max(0, step - 300) + rng.gauss(0, 0.05)):
                break
            doubted = (doubted | {step}) & set(watch.doubts)
        assert rise.step in doubted and 300 <= rise.step <= 300 + 0.5 / slope


def test_a_small_shift_becomes_the_level_and_a_later_rise_has_its_own_start():
    assert rises([1.0] * 50 + [1.3] * 300 + [6.0] * 20) == {360: (351, 1.3, 6.0)}


def test_a_series_that_ends_in_a_rise_says_so_but_not_for_one_spike():
    watch, found = LossWatch(), []
    for step, loss in enumerate([1.0] * 30 + [5.0, 6.0, 7.0], 1):
        watch.add(step, loss)
        found.append(watch.rising())
    assert found == [None] * 32 + [(31, 1.0, 6.0)]


def test_what_logs_hold_besides_one_series_is_no_rise():
    calm = list(enumerate([1.0] * 30, 1))
    logs = {
        "a spike from every rank": calm + [(31, 9.0)] * 64,
        "a second run": calm + list(enumerate([9.0] * 30, 1)),
        "losses that are not finite": calm + list(enumerate([math.nan, math.inf] * 20, 31)),
        "empty first steps": list(enumerate([0.0] * 30 + [9.0] * 30, 1)),
    }
    for name, log in logs.items():
        watch = LossWatch()
        assert not any(watch.add(*entry) for entry in log), name


def test_the_state_is_small_json_that_goes_on_alike():
    for rng in map(random.Random, range(10)):
        losses, watch, found = ruined(rng, healthy(rng, 600), 500), LossWatch(), {}
        for step, loss in enumerate(losses, 1):
            text = json.dumps(dataclasses.asdict(watch), allow_nan=False)
            watch = LossWatch(**json.loads(text))
            found |= {step: rise} if (rise := watch.add(step, loss)) else {}
            assert len(text) < 3000
        assert found == rises(losses) != {}
