"""The fuzzer's targets on a fixed series of mutations. scripts/fuzz.sh searches further."""

import random
import re

import pytest

from tests.fuzz.targets import SEEDS, WORDS


def mutated(seed, luck):
    parts = re.split(rb'("\w*"|\w+|\[[^]]*]|.)', seed, flags=re.DOTALL)
    for _ in range(luck.randint(1, 3)):
        choices = [luck.choice(WORDS), luck.choice(WORDS), luck.choice(parts), luck.randbytes(1)]
        parts[luck.randrange(len(parts))] = luck.choice(choices)
    return b"".join(parts)


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_no_input_breaks_it(target):
    luck = random.Random(0)
    for _ in range(2000):
        target(mutated(luck.choice(SEEDS[target]), luck))
