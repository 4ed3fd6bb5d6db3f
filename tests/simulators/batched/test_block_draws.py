"""Uniform samples that are drawn in blocks equal those of one generator per env."""

import numpy as np
import pytest
from gymnasium.utils import seeding

from envfactory.tasks.rngs import BLOCK_SIZE, GymnasiumRngs

ROW_COUNT = 5


@pytest.mark.parametrize("seed", range(20))
def test_any_sequence_of_operations_matches_separate_generators(seed):
    rng = np.random.default_rng(seed)
    rngs = GymnasiumRngs(ROW_COUNT)
    references = [seeding.np_random(row)[0] for row in range(ROW_COUNT)]
    for row in range(ROW_COUNT):
        rngs.seed(row, row)

    operations = ["uniform", "save", "load", "seed", "normal", "large"]
    for operation in rng.choice(operations, 150, p=[0.8, 0.08, 0.05, 0.05, 0.01, 0.01]):
        rows = np.unique(rng.integers(ROW_COUNT, size=3))
        row = rows.item(0)
        count = BLOCK_SIZE + 1 if operation == "large" else int(rng.integers(1, BLOCK_SIZE // 2 + 1))
        if operation in ("uniform", "large"):
            expected = [references[row].random(count) for row in rows]
            np.testing.assert_array_equal(rngs.draw_uniform(rows, count), expected)
        elif operation == "normal":
            expected = [references[row].standard_normal(count) for row in rows]
            np.testing.assert_array_equal(rngs.draw_normal(rows, count), expected)
        elif operation == "save":
            assert rngs.get_state(row) == rngs.export_state(references[row])
        elif operation == "load":
            references[row].integers(10, dtype=np.uint32)  # Leaves half of a 64-bit output in the state.
            state = rngs.export_state(references[row])
            rngs.set_state(rows, state)
            for target_row in rows:
                references[target_row] = rngs.load_state(None, state)
        else:
            rngs.seed(row, count)
            references[row] = seeding.np_random(count)[0]

    assert [rngs.get_state(row) for row in range(ROW_COUNT)] == list(map(rngs.export_state, references))
