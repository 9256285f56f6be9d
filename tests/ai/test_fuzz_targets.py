"""The fuzz targets on seeded mutations of their inputs, which needs no atheris."""

import json
import random

import pytest

from fuzz.mutation import mutate
from fuzz.targets import TARGETS
from fuzz.web import statuses


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_inputs_raise_only_expected_errors(name):
    rng, target = random.Random(name), TARGETS[name]
    seeds = [seed for seed in target.seeds() if len(seed) < 6000]
    for _ in range(target.tries):
        data = rng.choice(seeds)
        for _ in range(rng.randint(1, 4)):
            data = mutate(data, rng)
        target.run(data)


@pytest.mark.parametrize("name", ["web", "ai_sdk", "ag_ui"])
async def test_the_web_app_takes_the_seeds_so_that_mutations_get_past_its_first_checks(name):
    target = TARGETS[name]
    for seed in target.seeds():
        assert max(await statuses(*target.run.args, seed)) < 300


@pytest.mark.parametrize("field", ["forgotten", "summaryCount"])
def test_a_checkpoint_with_an_absurd_count_is_passed_over(field):
    [seed] = TARGETS["checkpoint"].seeds()
    TARGETS["checkpoint"].run(json.dumps(json.loads(seed) | {field: 2**70}).encode())
