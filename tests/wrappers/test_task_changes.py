"""`action_fn`, `reward_fn`, `termination_fn` and `action_delay`, on toy envs with exact answers."""

import functools
import json
import pickle
import random

import numpy as np
import pytest
from gymnasium import spaces
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, continue_rollout, read_log_rows
from toys import NESTED_SPACE, VARIABLE_SIZE_SPACE, Counter, Faulty, Sampler, VariableInfoEnv

import envfactory
from envfactory import EnvError, transforms

LONG_COUNTER = functools.partial(Counter, 100)


def make_envs(env_id=LONG_COUNTER, num_envs=2, **options):
    return envfactory.vectorized(env_id, **{"seed": 0, "num_envs": num_envs, "backend": "inline"} | options)


def increment_actions(actions):
    return (actions + 1) % 5


def encode_step(step):
    """Return digits for the previous step count, the action and the next step count."""
    return 100 * step.obs[:, 0] + 10 * step.action + step.next_obs[:, 0]


def is_action_4(step):
    return step.action == 4


ALL_CHANGES = {
    "action_fn": increment_actions,
    "reward_fn": encode_step,
    "termination_fn": is_action_4,
    "action_delay": 2,
    "preprocessing_fn": transforms.add_noise(0.1),
}


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("delay", [0, 1, 3])
@pytest.mark.parametrize("repeat", [1, 2])
def test_random_subsets_of_envs_match_a_reference_model(mode, delay, repeat):
    rng = np.random.default_rng(delay)
    options = ALL_CHANGES | {"action_delay": delay, "preprocessing_fn": None, "addl_repeat_count": repeat - 1}
    queues = [[0] * delay for _ in range(4)]
    step_counts = [0] * 4
    needs_reset = [False] * 4
    with make_envs(functools.partial(Counter, 12), 4, autoreset_mode=mode, **options) as envs:
        envs.reset()
        for _ in range(80):
            env_ids = rng.permutation(4)[: rng.integers(1, 5)]
            actions = rng.integers(5, size=len(env_ids))
            _, rewards, terminated, _, _ = envs.step(actions, env_ids=env_ids)
            for env_id, action, reward, is_terminated in zip(env_ids, actions, rewards, terminated, strict=True):
                if needs_reset[env_id]:
                    needs_reset[env_id] = False
                    assert (reward, is_terminated) == (0, False)
                    continue
                queues[env_id].append((action + 1) % 5)
                applied_action = queues[env_id].pop(0)
                assert reward == 101 * step_counts[env_id] + 10 * applied_action + repeat
                step_counts[env_id] += repeat
                assert is_terminated == (applied_action == 4 or step_counts[env_id] == 12)
                if is_terminated:
                    queues[env_id] = [0] * delay
                    step_counts[env_id] = 0
                    needs_reset[env_id] = mode == "next_step"
            if mode == "disabled" and terminated.any():
                envs.reset(options={"reset_mask": np.isin(np.arange(4), env_ids[terminated])})


def add_global_noise(step):
    return step.reward + np.random.normal(size=len(step.reward))


def choose_global_actions(actions):
    draw = getattr(__import__("random"), "randrange")  # noqa: B009 - Only an audited call can find this draw.
    return np.array([draw(5) for _ in actions])


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("same_step", ALL_CHANGES),
        ("next_step", ALL_CHANGES | {"reward_fn": add_global_noise, "action_fn": choose_global_actions}),
    ],
)
def test_results_and_checkpoints_do_not_depend_on_the_workers(mode, options):
    with (
        make_envs(num_envs=5, autoreset_mode=mode, **options) as inline,
        make_envs(num_envs=5, autoreset_mode=mode, backend="process", num_workers=2, **options) as workers,
    ):
        assert_trees_equal(collect_rollout(workers, 21), collect_rollout(inline, 21))
        checkpoint = inline.checkpoint()
        expected = continue_rollout(inline, 12)
        workers.restore(checkpoint)
        assert_trees_equal(continue_rollout(workers, 12), expected)


def test_global_draws_are_separate_for_each_env_and_follow_the_seed():
    process_state = random.getstate()
    with make_envs(reward_fn=add_global_noise, action_fn=choose_global_actions) as envs:
        first_rollout = collect_rollout(envs, 5, seed=3)
        assert_trees_equal(collect_rollout(envs, 5, seed=3), first_rollout)
    assert len({reward for result in first_rollout[1:] for reward in result[1]}) == 10
    assert random.getstate() == process_state


class LowPassFilter:
    previous = 0

    def __call__(self, actions):
        self.previous = (self.previous + actions) // 2
        return self.previous


def make_held_rng_fn():
    rng = np.random.default_rng(0)
    return lambda actions: rng.integers(5, size=len(actions))


@pytest.mark.parametrize(("make_fn", "name"), [(LowPassFilter, "self.previous"), (make_held_rng_fn, "rng")])
def test_a_stateful_function_warns_if_it_gets_only_some_envs(make_fn, name):
    with make_envs(action_fn=make_fn()) as envs:
        collect_rollout(envs, 3)
    with envfactory.call_to_run(LONG_COUNTER, 0, 1, action_fn=make_fn())() as env:
        env.reset()
        with pytest.warns(UserWarning, match=f"action_fn changes {name} .* depend on num_workers"):
            env.step(4)


def test_a_pure_function_is_called_once_per_agent_step_on_the_whole_batch():
    shapes = []

    def record_shape(actions):
        shapes.append(actions.shape)
        return actions

    with make_envs(num_envs=3, action_fn=record_shape, addl_repeat_count=2) as envs:
        collect_rollout(envs, 3)
        envs.send(np.zeros(3, int))
        envs.recv()
    assert shapes == [(3,)] * 4


def test_a_state_continues_in_another_env():
    with make_envs(**ALL_CHANGES) as envs:
        envs.reset()
        for action in (0, 1, 2):
            envs.step([action, 0])
        envs.set_state(pickle.loads(pickle.dumps(envs.get_state([0]))), env_ids=[1])
        for expected_reward in (324, 435):
            obs, reward, *_ = envs.step([0, 0])
            assert reward.tolist() == [expected_reward] * 2
            assert obs[0].tolist() == obs[1].tolist()


@pytest.mark.parametrize(
    ("name", "value"),
    [("action_fn", np.abs), ("reward_fn", is_action_4), ("termination_fn", encode_step), ("action_delay", 1)],
)
def test_a_checkpoint_needs_the_same_changes(name, value):
    with make_envs(**{name: ALL_CHANGES[name]}) as source, make_envs(**{name: value}) as other, make_envs() as stock:
        for envs in (source, other, stock):
            envs.reset()
        for saved, target in ((source, other), (source, stock), (stock, source)):
            with pytest.raises(ValueError, match=f"whose {name} is"):
                target.restore(saved.checkpoint())


def test_step_has_the_simulators_observation_whatever_the_agent_gets():
    options = {"sensors": ["vector"], "preprocessing_fn": transforms.add_noise(5), "frame_stack": 2}
    with make_envs(reward_fn=encode_step, add_timestep=True, record_rollouts=True, **options) as envs:
        envs.reset()
        assert [envs.step([3, 4])[1].tolist() for _ in range(2)] == [[31, 41], [132, 142]]


def test_writing_to_step_changes_nothing_else():
    def overwrite_step(step):
        for array in (step.obs, step.next_obs, step.action, step.reward, step.info["n"], step.terminated):
            array += True
        return step.reward

    with make_envs(Counter, reward_fn=overwrite_step) as envs, make_envs(Counter) as stock:
        for actual, expected in zip(collect_rollout(envs, 5)[1:], collect_rollout(stock, 5)[1:], strict=True):
            assert_trees_equal(actual, (expected[0], expected[1] + 1, *expected[2:]))


def test_info_has_arrays_and_masks():
    with make_envs(VariableInfoEnv, 3, reward_fn=lambda step: step.info["x"] + step.info["_x"]) as envs:
        envs.reset()
        assert envs.step([0, 1, 2])[1].tolist() == [1, 1.75, 0]


def test_reward_fn_sees_the_result_of_termination_fn_and_the_time_limit():
    options = {"reward_fn": lambda step: 10 * step.terminated + step.truncated, "termination_fn": is_action_4}
    with make_envs(max_episode_steps=2, **options) as envs:
        envs.reset()
        assert [envs.step([4, 0])[1].tolist() for _ in range(2)] == [[10, 0], [10, 1]]


def test_logs_keep_the_simulators_return_and_rollouts_the_agents_view(tmp_path):
    options = ALL_CHANGES | {"action_delay": 1, "preprocessing_fn": None, "vis_interval": None}
    with make_envs(num_val_processes=1, log_dir=tmp_path, record_rollouts=True, **options) as envs:
        envs.reset()
        for action in (1, 3, 0):
            *_, info = envs.step([action, action])
    assert info["episode"]["r"].tolist() == [3, 3]
    for env_id, split in enumerate(("train", "val")):
        assert info["rollout"]["acts"][env_id].tolist() == [1, 3, 0]
        assert info["rollout"]["rews"][env_id].tolist() == [1, 122, 243]
        assert [(row["r"], row["l"], row["truncated"]) for row in read_log_rows(tmp_path, split)] == [(3, 3, 0)]


def test_only_changes_to_the_logged_return_make_another_task(tmp_path):
    def get_task_id(**options):
        log_dir = tmp_path / str(len(list(tmp_path.iterdir())))
        with make_envs(log_dir=log_dir, vis_interval=None, **options) as envs:
            envs.reset()
        (path,) = log_dir.glob("*/*.json")
        return json.loads(path.read_text())["task_id"]

    stock_id = get_task_id()
    assert get_task_id(reward_fn=encode_step) == stock_id
    other_ids = [
        get_task_id(action_fn=increment_actions),
        get_task_id(termination_fn=is_action_4),
        get_task_id(action_delay=1),
        get_task_id(action_delay=2),
        get_task_id(randomize={"length": lambda defaults, rng: defaults + 1}),
    ]
    assert len({stock_id, *other_ids}) == 6


def test_call_to_run_matches_the_sub_environment():
    make_env = pickle.loads(pickle.dumps(envfactory.call_to_run(LONG_COUNTER, 0, 1, **ALL_CHANGES)))
    with make_envs(autoreset_mode="disabled", **ALL_CHANGES) as envs, make_env() as env:
        assert env.reset()[0].tolist() == envs.reset()[0][1].tolist()
        for action in (0, 3, 1, 1):
            assert_trees_equal(env.step(action)[:3], [value[1] for value in envs.step([0, action])[:3]])


def test_a_restarted_env_starts_with_an_empty_queue():
    options = {"action_delay": 1, "reward_fn": encode_step, "backend": "process", "on_crash": "restart"}
    with make_envs(Faulty, 1, **options) as envs:
        envs.reset()
        envs.step([3])
        _, reward, _, truncated, _ = envs.step([3])
        assert (reward.item(), truncated.item()) == (0, True)
        assert [envs.step([1])[1].item() for _ in range(2)] == [1, 112]


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(np.float32([-1, 2, -3]), np.float32([1, 3, -2])), np.float32([0, 2, -2])),
        (spaces.Box(1, 9, (1,), np.uint8), np.uint8([1])),
        (spaces.Discrete(3, start=5), np.int64(5)),
        (spaces.Discrete(3, start=-1), np.int64(0)),
        (spaces.MultiDiscrete([2, 2], start=[-4, 0]), np.int64([-3, 0])),
        (NESTED_SPACE, None),
    ],
)
def test_an_episode_starts_with_the_valid_action_nearest_zero(space, expected):
    applied_actions = []

    def record_action(step):
        applied_actions.append(step.action)
        return step.reward

    with make_envs(
        functools.partial(Sampler, VARIABLE_SIZE_SPACE, space), 1, action_delay=1, reward_fn=record_action
    ) as envs:
        envs.reset(seed=5)
        actions = envs.action_space.sample()
        assert not any(envs.step(actions)[2:4])
        envs.step(envs.action_space.sample())
    assert_trees_equal(applied_actions[1], actions)
    if expected is not None:
        assert_trees_equal(applied_actions[0][0], expected)


def test_action_delay_rejects_actions_without_a_zero():
    with pytest.raises(ValueError, match="action_delay needs actions of a fixed size"):
        make_envs(functools.partial(Sampler, spaces.Discrete(2), spaces.Text(4)), action_delay=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_fn": lambda actions: actions + 5}, r"action_fn\(actions\) must be integers in Discrete\(5\)"),
        ({"action_fn": lambda actions: actions[:1]}, r"action_fn\(actions\) must have shape \(2,\).* not \(1,\)"),
        ({"reward_fn": lambda step: step.obs}, r"reward_fn must .* shape \(2,\).* returned shape \(2, 3\)"),
        ({"reward_fn": lambda step: step.reward * np.nan}, "reward_fn must return values that are finite"),
        ({"reward_fn": lambda step: None}, "reward_fn must .* returned None"),
        ({"termination_fn": lambda step: step.reward}, "termination_fn must return booleans.* dtype float64"),
        ({"reward_fn": lambda step: step.data.qpos}, "step.data needs MuJoCo"),
    ],
)
def test_a_wrong_result_is_an_error_at_the_first_call(options, message):
    with make_envs(**options) as envs:
        envs.reset()
        with pytest.raises(EnvError, match=message):
            envs.step([0, 0])


@pytest.mark.parametrize(
    "options", [{"reward_fn": 1.0}, {"action_delay": -1}, {"action_delay": 0.5}, {"randomize": {"length": 3}}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make_envs(**options)
