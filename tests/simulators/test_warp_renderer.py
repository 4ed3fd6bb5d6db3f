"""What `"renderer": "warp"` draws, compared with OpenGL."""

import numpy as np
import pytest
from render_support import MESHES_XML, SHAPES_XML, Slide, assert_images_agree, make_sensors
from support import collect_rollout, skip_if_missing

from envfactory import vectorized
from envfactory.randomization import add_normal, sample_uniform, scale_uniform

pytestmark = skip_if_missing("mujoco_warp", "dm_control")


def compare_rollouts(env_id, views, num_envs=3, prepare=lambda envs: None, max_color_error=6, **options):
    """Compare both renderers in each of `views`, also in final observations, and return Warp's last observation."""
    rollouts = {}
    for renderer in ("warp", "opengl"):
        sensors = {"DEFAULT": None}
        for prefix, spec in views.items():
            sensors |= make_sensors(renderer, prefix, **spec)
        with vectorized(env_id, 0, num_envs, sensors=sensors, backend="inline", max_episode_steps=2, **options) as envs:
            prepare(envs)
            rollouts[renderer] = envs.observation_space, collect_rollout(envs, 3)
    space, results = rollouts["warp"]
    expected_space, expected_results = rollouts["opengl"]
    assert space == expected_space
    pairs = [(result[0], expected[0]) for result, expected in zip(results, expected_results, strict=True)]
    pairs += zip(results[2][-1]["final_obs"], expected_results[2][-1]["final_obs"], strict=True)
    for obs, expected_obs in pairs:
        np.testing.assert_array_equal(obs["DEFAULT"], expected_obs["DEFAULT"])
        for prefix in views:
            assert_images_agree(obs, expected_obs, prefix, max_color_error)
    assert results[-1][0] in space
    return results[-1][0]


def test_every_type_of_camera_agrees_with_opengl():
    views = {
        "": {},
        "orthographic ": {"camera": "orthographic"},
        "intrinsics ": {"camera": "intrinsics"},
        "target ": {"camera": 3, "size": (60, 40)},
        "free ": {"camera": -1, "size": 56},
    }
    obs = compare_rollouts(Slide, views)
    assert set(np.unique(obs["segmentation"])) == {-1, 0, 1, 2, 4}  # All geoms but the hidden one.


def test_sites_tendons_and_translucent_geoms_have_their_colors():
    with vectorized(Slide, 0, 1, sensors=make_sensors("warp")) as envs:
        obs = envs.reset()[0]
    rgb = obs["rgb"][0].astype(int)
    is_in_front_of_sky = obs["depth"][0, ..., 0] < 5
    pixels = rgb[is_in_front_of_sky & (obs["segmentation"][0, ..., 0] == -1)]
    colors = {tuple(pixel) for pixel in (pixels > pixels.max(axis=1, keepdims=True) / 2).astype(int).tolist()}
    assert colors >= {(0, 1, 0), (0, 0, 1), (1, 0, 1)}
    red, green, _ = rgb[obs["segmentation"][0, ..., 0] == 1].T
    assert (red > green).all()
    assert np.median(green) > 10  # The floor and the ball show through the red glass.


def test_meshes_height_fields_and_flexes_agree_with_opengl():
    obs = compare_rollouts(Slide, {"": {"fast": True}}, env_specific_kwargs={"xml_string": MESHES_XML})
    assert set(np.unique(obs["segmentation"])) == {-1, 0, 1}
    assert ((obs["segmentation"] == -1) & (obs["depth"] < 5)).sum() > 3 * 100  # The flex.


def test_each_env_has_its_randomized_fields():
    randomize = {
        "model.geom_rgba": lambda rgba, rng: np.where([1, 1, 1, 0], sample_uniform(0, 1)(rgba, rng), rgba),
        "model.site_rgba": scale_uniform(0.5, 1),
        # OpenGL keeps the initial size of a plane, which is geom 0.
        "model.geom_size": lambda size, rng: np.where(np.arange(5)[:, None], scale_uniform(0.7, 1.2)(size, rng), size),
        "model.site_pos": add_normal(0.05),
        "model.tendon_width": scale_uniform(0.8, 1.2),
        "model.cam_pos": add_normal(0.1),
        "model.cam_fovy": scale_uniform(0.8, 1.2),
        "model.light_pos": add_normal(0.3),
        "model.light_diffuse": sample_uniform(0, 1),
    }
    compare_rollouts(Slide, {"": {}}, randomize=randomize)


def test_set_attr_changes_one_env():
    def change_models(envs):
        envs.set_attr("model.geom_group", np.array([0, 3, 0, 0, 0]), env_ids=[1])
        envs.set_attr("model.mat_rgba", np.array([[1, 0, 0, 1]]), env_ids=[2])

    obs = compare_rollouts(Slide, {"": {}}, prepare=change_models)
    assert [set(np.unique(geom_ids)) & {1, 3} for geom_ids in obs["segmentation"]] == [{1}, {3}, {1}]
    cylinder_colors = [rgb[ids[..., 0] == 2].mean(0) for rgb, ids in zip(obs["rgb"], obs["segmentation"], strict=True)]
    assert [color[0] > color[1] for color in cylinder_colors] == [False, False, True]


def test_sky_has_opengls_orientation():
    def sample_orientation(quaternions, rng):
        return rng.normal(0, 1, quaternions.shape[1:])

    xml = SHAPES_XML.replace('builtin="gradient"', 'builtin="gradient" mark="random" markrgb="1 1 1" random=".2"')
    xml = xml.replace('width="16"', 'width="6"')
    options = {"env_specific_kwargs": {"xml_string": xml}, "randomize": {"model.cam_quat": sample_orientation}}
    images = []
    for renderer in ("warp", "opengl"):
        with vectorized(Slide, 0, 24, sensors=make_sensors(renderer), backend="inline", **options) as envs:
            obs = envs.reset()[0]
        images.append(obs["rgb"] * (obs["depth"] == envs.single_observation_space["depth"].high).astype(float))
    assert images[1].std() > 30
    assert np.abs(images[0] - images[1]).mean(axis=(1, 2, 3)).max() < 8


def test_dm_control_draws_each_envs_target():
    obs = compare_rollouts("dm_finger.turn_easy", {"": {}, "second ": {"camera": 1}})
    assert not np.array_equal(obs["rgb"][0], obs["rgb"][1])


def test_dm_controls_reward_colors_are_drawn():
    def enlarge_target(envs):  # The tip is then within it.
        envs.set_attr("task._target_radius", 0.3)

    options = {"env_specific_kwargs": {"visualize_reward": True}, "prepare": enlarge_target}
    obs = compare_rollouts("dm_finger.turn_easy", {"": {}}, 1, max_color_error=10, **options)
    assert (obs["depth"] < 1).mean() < 0.3  # At a reward of 1 the target is translucent, so it has no depth.


@pytest.mark.parametrize("num_envs", [1, 3], ids=["python", "batched"])
def test_gymnasium_tracking_and_free_cameras_agree_with_opengl(num_envs):
    compare_rollouts(
        "Gym_Hopper-v5", {"": {}, "free ": {"camera": -1}}, num_envs, max_color_error=60
    )  # The floor has no mipmaps.


def test_reloaded_model_is_drawn():
    def reload_model(env):
        from dm_control.suite import finger

        xml, assets = finger.get_model_and_assets()
        env.physics.reload_from_xml_string(xml.replace(b'name="cap1"', b'name="cap1" group="4"'), assets)

    obs = compare_rollouts("dm_finger.turn_easy", {"": {}}, prepare=lambda envs: envs.apply(reload_model, [1]))
    assert len(np.unique(obs["segmentation"][1])) == len(np.unique(obs["segmentation"][0])) - 1
