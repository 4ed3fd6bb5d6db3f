"""How `"renderer": "warp"` combines with other options, and what it rejects."""

import numpy as np
import pytest
from render_support import SHAPES_XML, SIZE, Slide, make_sensors
from support import assert_trees_equal, collect_rollout, continue_rollout, skip_if_missing, start_script

from envfactory import transforms, vectorized
from envfactory.randomization import scale_uniform

pytestmark = skip_if_missing("mujoco_warp", "dm_control")

SENSORS = make_sensors("warp")
TASKS = [Slide, "dm_finger.turn_easy", "Gym_Hopper-v5"]
BUILTIN_TASKS = TASKS[1:]
RANDOMIZE = {"model.geom_rgba": scale_uniform(0.9, 1.1), "model.body_pos": scale_uniform(0.95, 1.05)}


def collect_observations(env_id, prepare=lambda envs: None, **options):
    with vectorized(env_id, 0, 5, sensors=SENSORS, max_episode_steps=2, randomize=RANDOMIZE, **options) as envs:
        prepare(envs)
        results = collect_rollout(envs, 3)
        return [result[0] for result in results], results[2][-1]["final_obs"], envs.options.route


@pytest.mark.parametrize("env_id", TASKS)
def test_task_stays_batched_with_equal_pixels_on_any_number_of_threads(env_id):
    expected = collect_observations(env_id, backend="inline", num_workers=1)
    assert expected[2] == "batched"
    assert_trees_equal(collect_observations(env_id, backend="inline", num_workers=3), expected)


def test_workers_draw_the_same_pixels():
    expected = collect_observations("dm_finger.turn_easy", backend="inline")
    assert_trees_equal(collect_observations("dm_finger.turn_easy", backend="process", num_workers=2), expected)


@pytest.mark.parametrize("env_id", BUILTIN_TASKS)
def test_python_envs_and_unbatched_rows_draw_the_same_pixels(env_id):
    expected = collect_observations(env_id, backend="inline")[:2]
    python_results = collect_observations(env_id, backend="inline", wrappers=[lambda env, rank: env])
    assert python_results[2].startswith("one env per rank")
    assert_trees_equal(python_results[:2], expected)
    mixed_results = collect_observations(env_id, lambda envs: envs.apply(id, [1, 3]), backend="inline")
    assert_trees_equal(mixed_results[:2], expected)


@pytest.mark.parametrize("env_id", TASKS)
def test_subsets_and_saved_states_give_the_same_pixels(env_id):
    options = {"sensors": SENSORS, "randomize": RANDOMIZE, "frame_stack": 2}
    with vectorized(env_id, 0, 4, **options) as envs, vectorized(env_id, 9, 4, **options) as other_envs:
        saved_obs = collect_rollout(envs, 1)[-1][0]
        states = envs.get_state()
        actions = envs.action_space.sample()
        expected = envs.step(actions)[0]
        assert_trees_equal(other_envs.set_state(states), saved_obs)
        for env_ids in ([3, 0, 2], [1]):
            obs = other_envs.step(actions[env_ids], env_ids)[0]
            assert_trees_equal(obs, {name: images[env_ids] for name, images in expected.items()})


def test_checkpoint_continues_with_the_same_pixels():
    with vectorized(Slide, 0, 3, sensors=SENSORS) as envs, vectorized(Slide, 0, 3, sensors=SENSORS) as restored_envs:
        collect_rollout(envs, 1)
        restored_envs.restore(envs.checkpoint())
        rollouts = []
        for current_envs in (envs, restored_envs):
            current_envs.action_space.seed(1)
            rollouts.append(continue_rollout(current_envs, 3))
    assert_trees_equal(*rollouts)


def test_transforms_and_frame_stack_apply_to_its_images():
    preprocess = transforms.independent({"rgb": transforms.channels_first})
    with vectorized(Slide, 0, 2, sensors=SENSORS) as envs:
        frames = [result[0]["rgb"] for result in collect_rollout(envs, 2)]
    with vectorized(Slide, 0, 2, sensors=SENSORS, preprocessing_fn=preprocess, frame_stack=3) as envs:
        stack = collect_rollout(envs, 2)[-1][0]["rgb"]
    assert not np.array_equal(frames[0], frames[2])
    assert_trees_equal(stack, np.stack(frames, axis=1).transpose(0, 1, 4, 2, 3))


def test_renderers_and_settings_mix_in_one_env():
    sensors = SENSORS | {"again": SENSORS["rgb"], "opengl": {"type": "rgb", "size": SIZE}}
    sensors["no shadows"] = SENSORS["rgb"] | {"fast": True}
    with vectorized(Slide, 0, 2, sensors=sensors, backend="inline") as envs:
        obs = collect_rollout(envs, 1)[-1][0]
    assert_trees_equal(obs["again"], obs["rgb"])
    assert 0 < np.abs(obs["opengl"].astype(float) - obs["rgb"]).mean() < 10
    assert (obs["no shadows"].astype(int) >= obs["rgb"] - 1.0).all()
    assert obs["no shadows"].mean() > obs["rgb"].mean() + 0.1


def test_it_needs_no_opengl_and_no_pytorch_and_prints_nothing(tmp_path):
    for env_id in BUILTIN_TASKS:  # Fills the kernel cache.
        vectorized(env_id, 0, 2, sensors=SENSORS).close()
    code = f"""
import sys
sys.modules.update(torch=None, OpenGL=None)
import envfactory
for env_id in {BUILTIN_TASKS}:
    with envfactory.vectorized(env_id, 0, 2, sensors={SENSORS}) as envs:
        envs.reset()
        assert envs.step(envs.action_space.sample())[0]["rgb"].std() > 10
try:
    envfactory.vectorized(env_id, 0, 2, sensors=["rgb"], backend="inline")
except Exception as error:
    assert "Cannot render" in str(error), error
    print("OpenGL fails")
"""
    with start_script(tmp_path, code, {"MUJOCO_GL": "disable"}) as process:
        assert process.communicate(timeout=180) == ("OpenGL fails\n", "")


def test_missing_extra_is_one_clear_error(tmp_path):
    code = """
import sys
sys.modules["warp"] = None
import envfactory
try:
    envfactory.vectorized("Gym_Hopper-v5", 0, 2, sensors={"rgb": {"renderer": "warp"}})
except ImportError as error:
    print(error)
"""
    with start_script(tmp_path, code) as process:
        assert "envfactory[warp]" in process.communicate(timeout=180)[0]


def test_progress_line_appears_only_while_a_kernel_compiles(tmp_path, monkeypatch, capfd):
    from envfactory.tasks.warp.runtime import import_warp, show_compile_progress

    warp, _ = import_warp()
    monkeypatch.setattr(warp.config, "kernel_cache_dir", str(tmp_path))

    @warp.kernel(module="unique")
    def do_nothing():
        pass

    outputs = []
    for _ in range(2):
        with show_compile_progress("Outer"), show_compile_progress("Inner"):
            warp.launch(do_nothing, 1, device="cpu")
        outputs.append(capfd.readouterr())
    assert "Outer (first use only): module 1" in outputs[0].err
    assert "Inner" not in outputs[0].err
    assert "\n" not in outputs[0].out + outputs[0].err
    assert outputs[1] == ("", "")


SKIN_XML = """
<mujoco>
  <worldbody><body name="b"><joint name="x"/><geom size="1"/></body></worldbody>
  <deformable>
    <skin vertex="0 0 0 1 0 0 0 1 0" face="0 1 2">
      <bone body="b" bindpos="0 0 0" bindquat="1 0 0 0" vertid="0 1 2" vertweight="1 1 1"/>
    </skin>
  </deformable>
  <actuator><motor joint="x" ctrlrange="-1 1"/></actuator>
</mujoco>
"""
FISHEYE_XML = SHAPES_XML.replace('name="intrinsics"', 'name="intrinsics" projection="fisheye"')


@pytest.mark.parametrize(
    ("env_id", "spec", "options", "message"),
    [
        (Slide, {"renderer": "vulkan"}, {}, "renderer must be 'opengl' or 'warp'"),
        (Slide, {"type": "DEFAULT"}, {}, "takes no renderer"),
        (Slide, {"camera": "back"}, {}, "no camera 'back'"),
        (Slide, {}, {"device": "cuda:99"}, "device='cuda:99' is not available"),
        (Slide, {}, {"env_specific_kwargs": {"xml_string": SKIN_XML}}, "cannot draw skins"),
        (Slide, {"camera": "intrinsics"}, {"env_specific_kwargs": {"xml_string": FISHEYE_XML}}, "fisheye"),
        ("Gym_Hopper-v5", {}, {"env_specific_kwargs": {"visual_options": {2: True}}}, "mjVIS_JOINT of visual_options"),
        *[
            (env_id, {}, {}, "cannot use 'renderer': 'warp'")
            for env_id in ("Gym_CartPole-v1", "Mujoco_Hopper-v5", "Atari_Pong", "Indoor_PointNav", "Doom_Basic")
        ],
    ],
)
def test_unsupported_request_is_rejected_at_construction(env_id, spec, options, message):
    with pytest.raises(ValueError, match=message):
        vectorized(env_id, 0, 2, sensors={"rgb": {"renderer": "warp", **spec}}, **options)
