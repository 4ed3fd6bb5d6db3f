"""`to_jax`: its steps inside `jit` and `lax.scan` equal those of the vector env."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from support import read_log_rows
from toys import Counter
from trainer_toys import VariableLengthEnv

from envfactory import evaluate, vectorized
from envfactory.adapters import to_jax


def scan_steps(envs, actions):
    return jax.jit(lambda actions: jax.lax.scan(lambda _, action: (None, envs.step(action)), None, actions)[1])(actions)


@pytest.fixture(params=["cpu", "accelerator"])
def callback_type(request, monkeypatch):
    """Also run the callback that accelerators use, which works on the CPU too."""
    if request.param == "accelerator":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.usefixtures("callback_type")
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("Gym_CartPole-v1", {}),
        ("Gym_CartPole-v1", {"autoreset_mode": "next_step", "gae_gamma": 0.9}),
        ("Gym_HalfCheetah-v5", {"max_episode_steps": 7, "log_info": {"x_velocity": "max"}}),
    ],
)
def test_scan_equals_the_vector_env(env_id, options):
    with to_jax(vectorized(env_id, 0, 8, **options)) as envs, vectorized(env_id, 0, 8, **options) as expected_envs:
        actions = np.stack([expected_envs.action_space.sample() for _ in range(30)])
        np.testing.assert_array_equal(envs.reset()[0], expected_envs.reset()[0].astype(np.float32), strict=True)
        *columns, info = jax.device_get(scan_steps(envs, actions))
        for index, action in enumerate(actions):
            *expected_columns, expected_info = expected_envs.step(action)
            for column, expected in zip(columns, expected_columns, strict=True):
                np.testing.assert_array_equal(column[index], expected.astype(column.dtype))
            final_obs = expected_columns[0].astype(np.float32)
            for row in np.flatnonzero(expected_info.get("_final_obs", ())):
                final_obs[row] = expected_info["final_obs"][row]
            np.testing.assert_array_equal(info["final_obs"][index], final_obs)
            np.testing.assert_array_equal(info["_episode"][index], expected_info.get("_episode", False))
            for key, values in info["episode"].items():
                np.testing.assert_allclose(values[index], expected_info.get("episode", {}).get(key, 0), rtol=1e-6)
        assert info["_episode"].any()


@pytest.mark.usefixtures("callback_type")
def test_calls_run_in_program_order_even_if_unused():
    with to_jax(vectorized(lambda: Counter(100), 0, 2, backend="inline")) as envs:

        @jax.jit
        def run_steps(seed, matrix):
            envs.reset(seed=seed)
            slow_action = (jnp.linalg.matrix_power(matrix, 64).sum() > -1).astype(int)
            envs.step(jnp.full(2, slow_action))
            envs.step(jnp.full(2, 2))
            return envs.step(jnp.full(2, 3))[0]

        for seed in (5, 6):
            obs = run_steps(seed, jnp.eye(200))
        assert envs.get_attr("steps") == (3, 3)
        assert envs.np_random_seed == (6, 7)
        assert obs[:, :2].tolist() == [[3, 3], [3, 3]]


def test_info_has_the_entries_from_before_and_after_a_reset():
    with to_jax(vectorized(Counter, 0, 1, backend="inline")) as envs:
        assert {key: value.item() for key, value in envs.reset()[1].items()} == {"began": True, "n": 0}
        info = scan_steps(envs, np.zeros((4, 1), int))[4]
    assert info["n"].ravel().tolist() == [1, 2, 0, 1]
    assert info["final_info"]["n"].ravel().tolist() == [1, 2, 3, 1]
    assert info["began"].ravel().tolist() == [False, False, True, False]


def test_masked_reset_inside_scan(tmp_path):
    options = {"autoreset_mode": "disabled", "backend": "inline", "log_dir": tmp_path, "vis_interval": None}
    with to_jax(vectorized(VariableLengthEnv, 0, 3, **options)) as envs:

        def step(obs, _):
            _, _, terminated, truncated, _ = envs.step(jnp.zeros(3, int))
            return envs.reset(options={"reset_mask": terminated | truncated})[0], terminated

        terminated = jax.lax.scan(step, envs.reset()[0], length=20)[1]
    assert len(read_log_rows(tmp_path)) == terminated.sum() > 8


def test_dict_spaces_and_64_bit_types():
    class DictEnv(Counter):
        observation_space = spaces.Dict(z=Counter.observation_space, a=spaces.Box(0, 255, (2, 2), np.uint8))
        action_space = spaces.Dict(z=spaces.Discrete(5), a=spaces.Box(-1, 1, (2,)))

        def reset(self, **kwargs):
            return {"z": super().reset(**kwargs)[0], "a": np.zeros((2, 2), np.uint8)}, {}

        def step(self, action):
            obs, *results = super().step(action["z"])
            return {"z": obs, "a": np.full((2, 2), 200 * action["a"][1], np.uint8)}, *results

    with jax.enable_x64(), to_jax(vectorized(DictEnv, 0, 1, backend="inline")) as envs:
        tag = envs.reset()[0]["z"][0, 2]
        obs, reward, *_ = envs.step({"z": jnp.array([4]), "a": jnp.array([[0.0, 0.5]])})
        assert (obs["z"].tolist(), obs["a"].max()) == ([[1, 4, tag]], 100)
        assert (obs["z"].dtype, obs["a"].dtype, reward.dtype) == (np.float64, np.uint8, np.float64)


def test_pixels_are_rendered_inside_scan():
    options = {"sensors": {"rgb": {"size": 16}}, "backend": "inline"}
    actions = np.ones((3, 1, 1), np.float32)
    with vectorized("Gym_InvertedPendulum-v5", 0, **options) as envs:
        envs.reset()
        expected = [envs.step(action)[0]["rgb"] for action in actions]
    with to_jax(vectorized("Gym_InvertedPendulum-v5", 0, **options), info_keys=[]) as envs:
        envs.reset()
        np.testing.assert_array_equal(scan_steps(envs, actions)[0]["rgb"], expected)


def test_policy_gradient_passes_by_the_step():
    with to_jax(vectorized("Gym_Pendulum-v1", 0, 2)) as envs:
        obs, _ = envs.reset()
        gradient = jax.grad(lambda weight: (weight * envs.step(weight * obs[:, :1])[1]).sum())(0.5)
        assert gradient < 0


def test_checkpoint_and_evaluate():
    with to_jax(vectorized("Gym_CartPole-v1", 0, 4)) as envs:
        envs.reset()
        actions = np.ones((20, 4), int)
        scan_steps(envs, actions)
        data = envs.checkpoint()
        expected = scan_steps(envs, actions)[0]
        assert isinstance(envs.restore(data)[0], jax.Array)
        np.testing.assert_array_equal(scan_steps(envs, actions)[0], expected)
        policy = jax.jit(lambda obs: (obs[:, 3] + obs[:, 2] > 0).astype(int))
        assert evaluate(envs, policy, 4, seed=1).returns.tolist() == [500] * 4


def test_invalid_actions_raise_and_leave_the_env_usable():
    with to_jax(vectorized("Gym_CartPole-v1", 0, 2)) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=r"actions must have shape \(2,\)"):
            jax.jit(envs.step)(jnp.zeros(3, int))
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"must be integers in Discrete\(2\)"):
            jax.block_until_ready(scan_steps(envs, np.full((2, 2), 7)))
        assert envs.step(jnp.zeros(2, int))[1].tolist() == [1, 1]
