"""Small tasks for engine="warp". Each further model costs seconds of compilation."""

import numpy as np

import envfactory

ARM_XML = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <light pos="0 -1 3"/>
    <camera name="side" pos=".3 -1.5 .5" xyaxes="1 0 0 0 0 1"/>
    <geom name="floor" type="plane" size="3 3 .1"/>
    <geom name="ball" pos="-.3 0 .1" size=".1"/>
    <body name="arm" pos="0 0 .7">
      <joint name="shoulder" axis="0 1 0" damping=".5" armature=".02"/>
      <geom type="capsule" fromto="0 0 0 .3 0 0" size=".04"/>
      <body name="forearm" pos=".3 0 0">
        <joint name="elbow" axis="0 1 0" range="-60 60" damping=".5" armature=".02"/>
        <geom type="capsule" fromto="0 0 0 .3 0 0" size=".04"/>
        <body name="hand" pos=".3 0 0"><geom size=".05"/><site name="imu"/></body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder" ctrlrange="-1 1" gear="20"/>
    <motor joint="elbow" ctrlrange="-2 1" gear="5"/>
  </actuator>
  <sensor><gyro name="gyro" site="imu"/></sensor>
</mujoco>
"""


class Reach(envfactory.MujocoTask):
    """Reads derived fields in every method, and mixes NumPy constants, lists and numbers into its arrays."""

    xml_string = ARM_XML
    frame_skip = 4
    max_episode_steps = 7
    state_fields = {"goal": (2,), "previous_height": ()}  # noqa: RUF012
    reward_scale = 1.0

    def reset_state(self, data, rng):
        data.qpos[:] = self.model.qpos0 + rng.uniform([-0.3, -0.5], 0.6, 2)
        data.qvel[:, [0, 1]] = rng.normal(0, 0.5, 2)
        data.qvel[:, np.array([False, True])] += 0.1 * rng.integers(-2, 3, 1)
        data.goal = data.body("hand").xpos[:, [0, 2]] + np.array([0.1, -0.1])

    def apply_action(self, data, action):
        data.previous_height[:] = data.body("hand").xpos[:, 2]
        data.ctrl[:] = self.xp.clip(action, *self.model.actuator_ctrlrange.T)

    def compute_observation(self, data):
        xp = self.xp
        hand = data.body("hand")
        parts = [data.qpos, data.qvel / 10, data.goal, hand.xmat[:, :3], data.sensor("gyro").data[:, 1:2] / 10]
        return xp.concat(parts, axis=1)

    def compute_reward(self, data, action):
        xp = self.xp
        distance = xp.linalg.vector_norm(data.body("hand").xpos[:, ::2] - data.goal, axis=1)
        rise = xp.maximum(data.body("hand").xpos[:, 2] - data.previous_height, 0)
        return self.reward_scale * (xp.where(distance < 0.1, 1.0, -distance) + rise + action[:, 0])

    def compute_termination(self, data):
        return data.body("hand").xpos[:, 2] < 0.5

    def compute_info(self, data):
        return {"height": data.body("hand").xpos[:, 2], "is_high": data.qpos[:, 0] < 0}

    def double_reward(self):
        self.reward_scale *= 2


def make_task_class(**attributes):
    return type("Variant", (Reach,), attributes)
