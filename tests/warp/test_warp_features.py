"""Each feature gives the same results with engine="warp" as with MuJoCo's own physics, to float32's precision."""

import collections
import pickle
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import assert_trees_equal, read_log_rows
from warp_support import (
    DEVICE,
    assert_trees_close,
    make_cpu_envs,
    make_warp_envs,
    run_rollout,
    run_steps,
    to_arrays,
)
from warp_tasks import Reach, make_task_class

import envfactory
from envfactory.randomization import add_normal, apply_every, sample_uniform, scale_uniform

pytestmark = pytest.mark.usefixtures("replay_graphs")

MODES = ["same_step", "next_step"]
RANDOMIZE = {
    "model.body_mass": scale_uniform(0.5, 1.5),
    "model.opt.gravity": add_normal([0, 0, 1]),
    "model.dof_damping": scale_uniform(0.5, 2),
    "data.qpos": add_normal(0.05),
    "data.qvel": apply_every(3, add_normal(0.2)),
}
FEATURES = {
    "plain": {},
    "time limit": {"max_episode_steps": 4},
    "action repeat": {"addl_repeat_count": 3},
    "frame stack": {"frame_stack": 3, "add_timestep": True},
    "frame stack axis": {"frame_stack": 2, "frame_stack_axis": 0},
    "normalization": {"gae_gamma": 0.9, "num_val_processes": 1},
    "actions": {"action_fn": lambda actions: -actions / 2, "action_delay": 2, "rescale_actions": True},
    "hooks": {
        "reward_fn": lambda step: step.reward + step.xp.abs(step.obs[:, 0] - step.next_obs[:, 1]) + step.info["height"],
        "termination_fn": lambda step: (step.data.body("hand").xpos[:, 0] > 0.55) & (step.action[:, 0] > 0),
    },
    "randomize": {"randomize": RANDOMIZE},
    "fields": {"sensors": {"DEFAULT": None, "critic": {"fields": ["data.cvel", "data.goal", "model.body_mass"]}}},
    "log_info": {"log_info": {"height": "max"}},
    "replica": {"replica": 1},
}
ALL_FEATURES = FEATURES["time limit"] | {
    **FEATURES["hooks"],
    **FEATURES["fields"],
    **FEATURES["actions"],
    "randomize": RANDOMIZE,
    "gae_gamma": 0.9,
    "addl_repeat_count": 2,
    "frame_stack": 2,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("feature", FEATURES)
def test_feature_matches_cpu(feature, mode):
    options = FEATURES[feature] | {"autoreset_mode": mode}
    expected = run_rollout(make_cpu_envs(Reach, **options), 25)
    assert any(result[2].any() for result in expected[1:])
    assert any(result[3].any() for result in expected[1:])
    assert_trees_close(run_rollout(make_warp_envs(Reach, **options), 25), expected)


def test_all_features_together_match_cpu():
    expected = run_rollout(make_cpu_envs(Reach, **ALL_FEATURES), 15)
    assert_trees_close(run_rollout(make_warp_envs(Reach, **ALL_FEATURES), 15), expected, 1e-2)


def test_results_are_tensors_on_the_device():
    with make_warp_envs(Reach) as envs:
        obs, _ = envs.reset()
        assert obs.device == torch.device(envs.device)
        assert envs.options.route == f"batched on MuJoCo Warp, on {envs.device}"
        for actions in (torch.zeros(4, 2, dtype=torch.float64), np.zeros((4, 2)), [[0, 1]] * 4):
            obs, reward, terminated, truncated, info = envs.step(actions)
            values = (obs, reward, terminated, truncated, info["final_obs"])
            assert {(type(value), value.device.type) for value in values} == {(torch.Tensor, DEVICE)}
            assert [value.dtype for value in values[:4]] == [torch.float32, torch.float32, torch.bool, torch.bool]
            assert to_arrays(obs) in envs.observation_space


def test_results_are_not_overwritten_and_actions_are_not_changed():
    with make_warp_envs(Reach) as envs:
        envs.reset()
        actions = torch.ones(4, 2, device=DEVICE, requires_grad=True)
        result = envs.step(actions)
        expected = pickle.loads(pickle.dumps(to_arrays(result)))
        run_steps(envs, 12)
        assert_trees_equal(to_arrays(result), expected)
        assert not result[0].requires_grad
        assert (actions == 1).all()


def test_subsets_and_masked_resets_match_cpu():
    def run_subsets(envs):
        with envs:
            results = [envs.reset()]
            rng = np.random.default_rng(0)
            for _ in range(25):
                env_ids = rng.permutation(4)[: rng.integers(1, 5)]
                obs, reward, terminated, truncated, _ = envs.step(rng.uniform(-1, 1, (len(env_ids), 2)), env_ids)
                results.append((obs, reward, terminated, truncated))
                mask = torch.zeros(4, dtype=torch.bool, device=obs.device)
                mask[env_ids] = terminated | truncated
                if mask.any():
                    results.append(envs.reset(options={"reset_mask": mask}))
            return to_arrays(tuple(results))

    options = {"autoreset_mode": "disabled", "frame_stack": 2}
    assert_trees_close(run_subsets(make_warp_envs(Reach, **options)), run_subsets(make_cpu_envs(Reach, **options)))


def test_steps_in_and_out_of_inference_mode():
    expected = run_rollout(make_warp_envs(Reach, **ALL_FEATURES), 12)[-6:]
    with make_warp_envs(Reach, **ALL_FEATURES) as envs:
        with torch.inference_mode():
            envs.reset()
            run_steps(envs, 6)
        actions = [envs.action_space.sample() for _ in range(6)]
        rewards = [to_arrays(envs.step(action)[1]) for action in actions]
    assert_trees_equal(rewards, [result[1] for result in expected])


def test_same_seed_repeats_exactly():
    with make_warp_envs(Reach, 64) as envs:
        rollouts = [[to_arrays(envs.reset(seed=seed)), *run_steps(envs, 20)] for seed in (0, 1, 0)]
    assert_trees_equal(rollouts[2], rollouts[0])
    assert_trees_equal(run_rollout(make_warp_envs(Reach, 64), 20), rollouts[0])
    assert not np.array_equal(rollouts[1][0][0], rollouts[0][0][0])


@pytest.mark.parametrize("options", [{}, ALL_FEATURES], ids=["plain", "all"])
@pytest.mark.parametrize("mode", MODES)
def test_checkpoint_resumes_exactly(mode, options):
    with make_warp_envs(Reach, autoreset_mode=mode, **options) as envs:
        envs.reset()
        envs.set_attr("reward_scale", 3.0)
        obs = run_steps(envs, 6)[-1][0]
        checkpoint = envs.checkpoint()
        expected = run_steps(envs, 12)
    assert b"torch" not in checkpoint
    with make_warp_envs(Reach, seed=5, autoreset_mode=mode, **options) as envs:
        assert_trees_close(to_arrays(envs.restore(checkpoint)[0]), obs, 1e-6)
        assert_trees_equal(run_steps(envs, 12), expected)
    with make_cpu_envs(Reach, autoreset_mode=mode, **options) as envs, pytest.raises(ValueError, match="engine"):
        envs.restore(checkpoint)


def test_one_state_loads_into_all_envs():
    with make_warp_envs(Reach, randomize={"model.body_mass": scale_uniform(0.5, 2)}) as envs:
        envs.reset()
        run_steps(envs, 2)
        envs.set_state(envs.get_state([2])[0])
        for _ in range(12):
            obs = envs.step(torch.full((4, 2), 0.5))[0]
            assert (obs == obs[0]).all()


def test_logs_and_evaluation_match_cpu(tmp_path):
    results = []
    for name, make_envs in {"warp": make_warp_envs, "cpu": make_cpu_envs}.items():
        with make_envs(Reach, log_dir=tmp_path / name, vis_interval=None, gae_gamma=0.9) as envs:
            evaluation = envfactory.evaluate(envs, lambda obs, starts: obs[:, :2] * ~starts[:, None], 7, recurrent=True)
        rows = read_log_rows(tmp_path / name)
        results.append([evaluation.returns, evaluation.lengths, [(row["r"], row["l"]) for row in rows]])
    assert_trees_close(*results)


def test_policy_and_normalizer_move_to_the_cpu():
    with make_warp_envs(Reach, gae_gamma=0.9) as envs, make_cpu_envs(Reach, gae_gamma=0.9) as cpu_envs:
        for each_envs in (envs, cpu_envs):
            each_envs.reset()
            run_steps(each_envs, 10)
        statistics = pickle.loads(pickle.dumps(envs.normalizer)).observations
        expected = cpu_envs.normalizer.observations
        assert type(statistics.mean) is np.ndarray
        assert_trees_close(vars(expected), {"mean": statistics.mean, "var": statistics.var, "count": statistics.count})
        envs.normalizer, cpu_envs.normalizer = cpu_envs.normalizer, envs.normalizer
        assert_trees_close(run_steps(envs, 5), run_steps(cpu_envs, 5))


def test_attributes_match_cpu():
    def change_attributes(envs):
        with envs:
            envs.reset()
            envs.set_attr("reward_scale", 2.0)
            envs.call("double_reward")
            envs.set_attr("model.geom_size", [size * 1.2 for size in envs.get_attr("model.geom_size")[:2]], [0, 3])
            envs.set_attr("model.geom_pos", envs.get_attr("model.geom_pos")[0] + 0.02)
            envs.get_attr("data.xmat")
            envs.set_attr("data.qpos", np.array([0.3, -0.2]), [1])
            names = ("reward_scale", "data.xmat", "data.geom_xpos", "data.goal", "model.geom_rbound", "model.nq")
            return [*map(envs.get_attr, names), *run_steps(envs, 10)]

    assert_trees_close(change_attributes(make_warp_envs(Reach)), change_attributes(make_cpu_envs(Reach)))


def test_declared_spaces_and_discrete_actions_match_cpu():
    def apply_action(self, data, action):
        data.ctrl[:] = self.xp.asarray([[-1.0, 0.0], [0.0, 1.0], [1.0, -1.0]])[action - 1]

    task_class = make_task_class(
        action_space=spaces.Discrete(3, start=1),
        observation_space=spaces.Dict(qpos=spaces.Box(-9, 9, (2,), np.float64), is_up=spaces.Discrete(2)),
        apply_action=apply_action,
        compute_observation=lambda self, data: {"qpos": data.qpos, "is_up": data.qpos[:, 0] < 0},
        compute_reward=lambda self, data, action: action,
    )
    assert_trees_close(run_rollout(make_warp_envs(task_class), 10), run_rollout(make_cpu_envs(task_class), 10))


def count_calls(self, data, action):
    self.counter.history.append(None)
    return self.xp.ones_like(data.time) * len(self.counter.history)


@pytest.mark.parametrize(
    ("compute_reward", "reason"),
    [
        (count_calls, "changes attributes"),
        (lambda self, data, action: self.xp.ones_like(data.time) * np.random.rand(), "draws from a generator"),
        (
            lambda self, data, action: self.xp.ones_like(data.time) * float(data.qpos.max()),
            "reads a tensor on the host",
        ),
    ],
)
def test_task_that_a_graph_would_freeze_is_called_at_every_step(compute_reward, reason, caplog):
    counter = types.SimpleNamespace(history=collections.deque())
    results = run_rollout(make_warp_envs(make_task_class(counter=counter, compute_reward=compute_reward)), 5)
    assert len({result[1][0] for result in results[1:]}) == 5
    assert [reason in record.message for record in caplog.records] == [True]


def test_task_code_is_not_called_once_it_is_captured(caplog):
    calls = []

    def compute_reward(self, data, action):
        calls.append(None)
        return Reach.compute_reward(self, data, action)

    with make_warp_envs(make_task_class(compute_reward=compute_reward)) as envs:
        envs.reset()
        run_steps(envs, 10)
        calls.clear()
        run_steps(envs, 10)
    assert not calls
    assert not caplog.records


def test_images_follow_the_state_and_the_colors():
    camera = {"size": (24, 32), "renderer": "warp"}
    options = {
        "sensors": {"rgb": camera, "depth": camera, "far": {"type": "segmentation", "camera": -1, **camera}},
        "randomize": {"model.geom_rgba": sample_uniform([0, 0, 0, 1], 1)},
        "frame_stack": 2,
    }
    results = run_rollout(make_warp_envs(Reach, **options), 10)
    expected_results = run_rollout(make_cpu_envs(Reach, **options), 10)
    for result, expected in zip(results[1:], expected_results[1:], strict=True):
        for name in options["sensors"]:
            for images, expected_images in (
                (result[0], expected[0]),
                (result[4]["final_obs"], expected[4]["final_obs"]),
            ):
                assert images[name].dtype == expected_images[name].dtype
                assert np.isclose(images[name], expected_images[name], rtol=1e-3, atol=name == "rgb").mean() > 0.99


def test_opengl_frames_and_videos_match_cpu(tmp_path):
    pytest.importorskip("av")
    options = {"render_mode": "rgb_array", "sensors": {"rgb": {"size": (24, 32), "renderer": "opengl"}}}
    frames = []
    for name, make_envs in {"warp": make_warp_envs, "cpu": make_cpu_envs}.items():
        with make_envs(Reach, 2, log_dir=tmp_path / name, vis_interval=1, **options) as envs:
            envs.reset()
            images = run_steps(envs, 9)[-1][0]["rgb"]
            frames.append((images, np.array(envs.render())))
            assert len(envfactory.evaluate(envs, lambda obs: np.zeros((2, 2)), 2, videos=1).videos) == 1
        assert len(list((tmp_path / name).rglob("*.mp4"))) >= 2
    for actual, expected in zip(*frames, strict=True):
        assert (actual == expected).mean() > 0.99


@pytest.mark.skipif(DEVICE == "cpu", reason="It needs a GPU.")
@pytest.mark.parametrize("feature", sorted(FEATURES.keys() - {"randomize"}))
def test_step_waits_for_the_gpu_once(feature):
    with make_warp_envs(Reach, **FEATURES[feature]) as envs:
        envs.reset()
        run_steps(envs, 20)
        actions = torch.ones(4, 2, device=DEVICE)
        with pytest.warns(UserWarning) as records:
            torch.cuda.set_sync_debug_mode("warn")
            for _ in range(20):
                envs.step(actions)
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(record.message) for record in records) == 20


@pytest.mark.skipif(DEVICE == "cpu", reason="It needs a GPU.")
def test_steps_are_ordered_with_the_current_stream():
    expected = run_rollout(make_warp_envs(Reach), 20)
    with make_warp_envs(Reach) as envs:
        envs.reset()
        for step_index in range(1, 21):
            with torch.cuda.stream(torch.cuda.Stream()):
                actions = torch.as_tensor(envs.action_space.sample(), device=DEVICE)
                slow_zero = (torch.ones(4096, 4096, device=DEVICE).matrix_power(3) * 0).sum()
                assert_trees_equal(to_arrays(envs.step(actions + slow_zero)[0]), expected[step_index][0])
