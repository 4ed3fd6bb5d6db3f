"""The cameras and videos of a user's task."""

import numpy as np
import pytest
from custom_tasks import HOPPER_XML, PLUGIN_XML, Hop, PlainHop
from support import assert_trees_equal, collect_rollout, skip_if_missing
from video_support import decode_video, list_videos

from envfactory import vectorized

mujoco = pytest.importorskip("mujoco")

SIZE = (48, 64)


@pytest.mark.parametrize("xml", [HOPPER_XML, PLUGIN_XML], ids=["batched", "serial"])
def test_each_env_is_drawn_with_its_own_state_and_model(xml):
    from envfactory.simulators.mujoco.camera import Renderer

    changed_xml = xml.replace('size=".1" rgba="1 0 0 1"', 'size=".2" rgba="0 0 1 1"')
    plain_envs = [PlainHop(0, xml), PlainHop(1, changed_xml), PlainHop(2, xml)]
    sensors = {name: {"size": SIZE} for name in ("rgb", "depth", "segmentation")}
    with vectorized(Hop, 0, 3, sensors=sensors, backend="inline", env_specific_kwargs={"xml_string": xml}) as envs:
        for field in ("geom_size", "geom_rgba", "body_mass", "body_inertia"):
            envs.set_attr(f"model.{field}", getattr(plain_envs[1].model, field), env_ids=[1])
        envs.reset()
        obs = envs.step(np.ones((3, 2)))[0]
    for env_id, plain_env in enumerate(plain_envs):
        plain_env.reset()
        plain_env.step(np.ones(2))
        renderer = Renderer(plain_env.model, SIZE, "track", fast=True)
        np.testing.assert_array_equal(obs["segmentation"][env_id], renderer.render_geom_ids(plain_env.data))
        renderer.close()
    is_torso = obs["segmentation"][..., 0] == plain_envs[0].model.geom("torso").id
    assert [obs["rgb"][index][is_torso[index]].mean(axis=0).argmax() for index in range(3)] == [0, 2, 0]
    assert obs["depth"][1][is_torso[1]].min() == pytest.approx(1.0, abs=0.03)


@skip_if_missing("av")
def test_video_shows_the_envs_model_and_leaves_the_rollout_unchanged(tmp_path):
    def collect_results(**options):
        with vectorized(Hop, 0, 2, backend="inline", **options) as envs:
            envs.set_attr("model.geom_rgba", np.array([0, 1, 0, 1]), env_ids=[0])
            return collect_rollout(envs, 10), envs.render() if options else None

    results, frames = collect_results(log_dir=tmp_path, vis_interval=1, video_budget=None, render_mode="rgb_array")
    assert_trees_equal(results, collect_results()[0])
    video_frame = decode_video(list_videos(tmp_path)[0])[0][0]
    assert [frame[110, 160].argmax() for frame in (video_frame, *frames)] == [1, 1, 0]
