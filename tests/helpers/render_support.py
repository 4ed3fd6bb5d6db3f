"""Scenes and comparisons for the tests of the Warp renderer.

Each model, and each combination of sensor types, compiles a kernel. So tests use few models, and all three types.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from envfactory import MujocoTask

IMAGE_TYPES = ("rgb", "depth", "segmentation")
SIZE = (48, 64)

SHAPES_XML = """
<mujoco>
  <visual><headlight specular="0 0 0"/></visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1=".3 .5 .7" rgb2="0 0 0" width="16"/>
    <material name="cyan" rgba="0 1 1 1"/>
  </asset>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <light pos="0 -1 3" diffuse=".6 .6 .6" specular="0 0 0"/>
    <camera name="front" pos="0 -3 1.2" xyaxes="1 0 0 0 .25 1"/>
    <camera name="orthographic" pos="0 -3 1.2" xyaxes="1 0 0 0 .25 1" projection="orthographic" fovy="2.5"/>
    <camera name="intrinsics" pos="0 -3 1.2" xyaxes="1 0 0 0 .25 1" sensorsize=".004 .002" focal=".004 .003"
            principal=".0003 .0002" resolution="64 32"/>
    <camera name="target" pos="2 -2 2" mode="targetbody" target="ball"/>
    <geom name="floor" type="plane" size="2 2 .1"/>
    <geom name="glass" type="box" size=".3 .05 .3" pos="-.3 -.6 .4" rgba="1 0 0 .4"/>
    <geom name="cylinder" type="cylinder" size=".25 .3" pos="-1.1 0 .3" material="cyan"/>
    <geom name="hidden" type="ellipsoid" size=".2 .25 .35" pos=".6 -.8 .4" group="3"/>
    <site name="left" pos="-1 0 1.2" size=".2" rgba="0 1 0 1"/>
    <site name="right" pos="1.1 0 .4" type="box" size=".25 .25 .25" rgba="0 0 1 1"/>
    <site name="hook" pos="1 .6 1.7"/>
    <body name="ball" pos="0 0 .5">
      <joint name="x" type="slide" axis="1 0 0"/>
      <geom name="ball" size=".35" rgba="1 1 0 1"/>
      <site name="anchor" pos=".8 0 .8"/>
    </body>
  </worldbody>
  <tendon>
    <spatial width=".13" rgba="1 0 1 1">
      <site site="left"/><geom geom="ball"/><site site="anchor"/>
      <pulley divisor="2"/><site site="anchor"/><site site="right"/>
    </spatial>
    <spatial width=".1" range="0 2.6"><site site="left"/><site site="hook"/></spatial>
  </tendon>
  <actuator><motor joint="x" gear="3000" ctrlrange="-1 1"/></actuator>
</mujoco>
"""

MESHES_XML = """
<mujoco>
  <asset>
    <mesh name="pyramid" vertex="0 0 0  .9 0 0  0 .9 0  0 0 .9"/>
    <hfield name="hills" nrow="3" ncol="3" size=".5 .5 .3 .1" elevation="0 0 0  0 1 0  0 .5 0"/>
  </asset>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <camera pos="0 -2 2" xyaxes="1 0 0 0 1 1"/>
    <geom type="hfield" hfield="hills" pos=".8 0 0"/>
    <body pos="-1 0 0"><joint name="x" type="slide" axis="1 0 0"/><geom type="mesh" mesh="pyramid"/></body>
    <flexcomp name="cloth" type="grid" count="3 3 1" spacing=".3 .3 .3" dim="2" pos="0 -.8 .3" radius=".002">
      <edge equality="true"/>
      <contact contype="0" conaffinity="0"/>
    </flexcomp>
  </worldbody>
  <actuator><motor joint="x" gear="3000" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


class Slide(MujocoTask):
    """Moves the first joint of its model."""

    xml_string = SHAPES_XML
    frame_skip = 10
    max_episode_steps = 3

    def reset_state(self, data, rng):
        data.qpos[:, :1] = rng.uniform(-0.3, 0.3, 1)

    def compute_observation(self, data):
        return data.qpos

    def compute_reward(self, data, action):
        return data.qpos[:, 0]


def make_sensors(renderer, prefix="", **spec):
    """Return the specs of the three image types for one view, under the names `prefix + type`."""
    return {prefix + name: {"type": name, "size": SIZE, "renderer": renderer, **spec} for name in IMAGE_TYPES}


def assert_images_agree(actual, expected, prefix="", max_color_error=6):
    """Assert that Warp's images, of any number of envs, equal OpenGL's away from edges, with similar colors."""
    rgb, depth, geom_ids = (expected[prefix + name] for name in IMAGE_TYPES)
    for name in IMAGE_TYPES:
        assert actual[prefix + name].shape == expected[prefix + name].shape
        assert actual[prefix + name].dtype == expected[prefix + name].dtype
    is_interior = _find_interior(geom_ids, depth)
    assert is_interior.mean() > 0.4
    np.testing.assert_array_equal(actual[prefix + "segmentation"][is_interior], geom_ids[is_interior])
    np.testing.assert_allclose(actual[prefix + "depth"][is_interior], depth[is_interior], rtol=0.02)
    assert np.quantile(np.abs(actual[prefix + "depth"] / depth - 1)[is_interior], 0.9) < 1e-3
    assert (actual[prefix + "segmentation"] != geom_ids).mean() < 0.01
    color_errors = np.abs(actual[prefix + "rgb"].astype(float) - rgb)
    mean_color_error = color_errors[is_interior].mean()
    assert mean_color_error < max_color_error, f"{prefix}rgb differs by {mean_color_error}"


def _find_interior(geom_ids, depth):
    """Return the pixels whose neighbors have the same ID and lie on the same smooth surface."""
    has_one_id = np.ptp(_get_neighbors(geom_ids), axis=-1) == 0
    inverse_depths = _get_neighbors(1 / depth)  # On a plane, these are linear in the image coordinates.
    second_differences = (inverse_depths + inverse_depths[..., ::-1]) * depth - 2
    return has_one_id & (np.abs(second_differences).max(axis=-1) < 0.02)


def _get_neighbors(images):
    """Return the 3x3 pixels around each pixel, along the last axis."""
    padding = [(0, 0)] * (images.ndim - 3) + [(1, 1), (1, 1)]
    windows = sliding_window_view(np.pad(images[..., 0], padding, "edge"), (3, 3), axis=(-2, -1))
    return windows.reshape(*images.shape[:-1], 9)
