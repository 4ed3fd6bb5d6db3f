import itertools

import numpy as np
import pytest

from envfactory.utils.env_rngs import EnvRngs

ALL_ROWS = slice(None)
DRAW_FNS = (
    lambda rng, shape: rng.uniform(-2, 3, shape),
    lambda rng, shape: rng.normal(1, 2, shape),
    lambda rng, shape: rng.integers(-3, 4, shape),
)


@pytest.mark.parametrize("seed", range(10))
def test_draws_do_not_depend_on_sharding_or_on_other_envs(seed):
    case_rng = np.random.default_rng(seed)
    seeds = case_rng.integers(2**62, size=case_rng.integers(1, 20)).tolist()
    batch = EnvRngs(seeds, "test")
    shards = [EnvRngs([env_seed], "test") for env_seed in seeds]
    for draw in DRAW_FNS * 5:
        shape = tuple(case_rng.integers(0, 5, case_rng.integers(3)).tolist())
        rows = np.unique(case_rng.integers(len(seeds), size=len(seeds)))
        actual = draw(batch.select_rows(rows), shape)
        expected = np.concatenate([draw(shards[row].select_rows(ALL_ROWS), shape) for row in rows])
        assert actual.shape == (len(rows), *shape)
        assert actual.tobytes() == expected.tobytes()


def test_distributions_have_the_expected_bounds_and_moments():
    rng = EnvRngs(range(200), "test").select_rows(ALL_ROWS)
    uniform, normal, integers = (draw(rng, 1000) for draw in DRAW_FNS)
    assert -2 <= uniform.min() < -1.999
    assert 2.999 < uniform.max() < 3
    assert (uniform.mean(), uniform.var()) == pytest.approx((0.5, 25 / 12), abs=0.02)
    standardized = (normal - 1) / 2
    assert [np.mean(standardized**power) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.07)
    values, counts = np.unique(integers, return_counts=True)
    assert values.tolist() == list(range(-3, 4))
    assert counts / integers.size == pytest.approx(1 / 7, abs=0.004)


def test_seeds_purposes_and_consecutive_draws_are_uncorrelated():
    draws = np.concatenate([EnvRngs(range(4), purpose).select_rows(ALL_ROWS).uniform(shape=20_001) for purpose in "ab"])
    for first, second in itertools.combinations([*draws[:, 1:], draws[0, :-1]], 2):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


def test_seeds_and_states_reproduce_the_draws():
    rngs = EnvRngs([5, 6, 7], "test")
    rng = rngs.select_rows(ALL_ROWS)
    first_draws = rng.uniform()
    state = rngs.get_state(0)
    second_draws = rng.uniform()
    rngs.seed_rows(np.array([0, 1]), [None, 7])
    rngs.set_state(np.array([2]), state)
    draws = rng.uniform()
    assert draws[0] not in (first_draws[0], second_draws[0])
    assert draws[1:].tolist() == [first_draws[2], second_draws[0]]


def test_a_parameter_is_never_spread_over_the_envs_by_accident():
    rng = EnvRngs(range(3), "test").select_rows(ALL_ROWS)
    with pytest.raises(ValueError, match=r"shape \(3,\), but each env draws shape \(\)"):
        rng.uniform(0, [1, 2, 3])
    with pytest.raises(ValueError, match="low < high"):
        rng.integers(2, 2)
