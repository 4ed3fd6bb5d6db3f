"""A user's `MujocoTask`, and the same task as a plain loop over `mj_step`."""

import numpy as np
from support import assert_trees_equal

import envfactory
from envfactory.utils.env_rngs import EnvRngs

HOPPER_XML = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <light pos="0 0 3"/>
    <geom name="floor" type="plane" size="3 3 .1"/>
    <body name="marker" mocap="true" pos="1 0 .1"><geom size=".02" contype="0" conaffinity="0"/></body>
    <body name="torso" pos="0 0 .33">
      <freejoint name="root"/>
      <camera name="track" mode="trackcom" pos="0 -1.2 0" xyaxes="1 0 0 0 0 1"/>
      <geom name="torso" size=".1" rgba="1 0 0 1"/>
      <site name="imu"/>
      <body name="leg">
        <joint name="hip" axis="0 1 0" range="-40 40" damping=".5" armature=".02"/>
        <joint name="spring" type="slide" axis="0 0 1" stiffness="300" damping="5"/>
        <geom name="leg" type="capsule" fromto="0 0 0 0 0 -.3" size=".04"/>
      </body>
    </body>
  </worldbody>
  <tendon><fixed name="coupling"><joint joint="hip" coef="1"/></fixed></tendon>
  <actuator>
    <motor name="hip" joint="hip" ctrlrange="-1 1" gear="20"/>
    <general name="spring" joint="spring" ctrlrange="-2 3" gear="30" dyntype="filter" dynprm=".05"/>
  </actuator>
  <sensor><gyro name="gyro" site="imu"/><accelerometer name="acceleration" site="imu"/></sensor>
</mujoco>
"""
PLUGIN_XML = HOPPER_XML.replace(
    "<worldbody>", '<extension><plugin plugin="mujoco.pid"/></extension><worldbody>'
).replace(
    '<motor name="hip" joint="hip" ctrlrange="-1 1" gear="20"/>',
    '<plugin name="hip" joint="hip" ctrlrange="-1 1" plugin="mujoco.pid" actdim="1">'
    '<config key="kp" value="20"/><config key="ki" value="5"/></plugin>',
)


class Hop(envfactory.MujocoTask):
    """Reads fields of several stages, in every method."""

    xml_string = HOPPER_XML
    frame_skip = 3
    max_episode_steps = 9
    state_fields = {"goal": (2,), "previous_height": ()}  # noqa: RUF012
    max_angle = 0.45

    def reset_state(self, data, rng):
        data.qvel[:] = rng.normal(0, 0.3, self.model.nv)
        data.joint("hip").qpos = rng.uniform(-0.2, 0.2, 1)
        data.goal = data.geom("leg").xpos[:, :2] + rng.uniform(-1, 1, 2)

    def apply_action(self, data, action):
        data.previous_height[:] = data.body("torso").xpos[:, 2]
        data.ctrl[:] = action

    def compute_observation(self, data):
        return {
            "state": self.xp.concat([data.qpos, data.qvel, data.goal], axis=1),
            "forces": self.xp.concat([data.sensor("acceleration").data, data.body("leg").cfrc_ext], axis=1),
        }

    def compute_reward(self, data, action):
        return data.body("torso").xpos[:, 2] - data.previous_height + action[:, 0]

    def compute_termination(self, data):
        return self.xp.abs(data.joint("hip").qpos[:, 0]) > self.max_angle

    def compute_info(self, data):
        return {"contact_count": data.ncon}


def make_task_class(base=Hop, **attributes):
    """Return a subclass that workers cannot import, like one that is defined in a notebook."""
    return type("Variant", (base,), attributes)


class PlainHop:
    """One env of `Hop`, written with MuJoCo's own functions."""

    def __init__(self, seed, xml=HOPPER_XML, max_angle=Hop.max_angle):
        import mujoco

        self.mujoco = mujoco
        self.model = mujoco.MjModel.from_xml_string(xml)
        self.data = mujoco.MjData(self.model)
        self.rng = EnvRngs([seed], "task").select_rows(slice(None))
        self.max_angle = max_angle
        self.has_ended = False

    def reset(self):
        self.mujoco.mj_resetData(self.model, self.data)
        self.data.qvel = self.rng.normal(0, 0.3, self.model.nv)[0]
        self.data.joint("hip").qpos = self.rng.uniform(-0.2, 0.2, 1)[0]
        self.mujoco.mj_forward(self.model, self.data)
        self.goal = self.data.geom("leg").xpos[:2] + self.rng.uniform(-1, 1, 2)[0]
        self.step_count = 0
        self.has_ended = False
        return self.observe()

    def observe(self):
        data = self.data
        self.mujoco.mj_forward(self.model, data)
        self.mujoco.mj_rnePostConstraint(self.model, data)
        return {
            "state": np.concatenate([data.qpos, data.qvel, self.goal]),
            "forces": np.concatenate([data.sensor("acceleration").data, data.body("leg").cfrc_ext]),
        }

    def step(self, action):
        self.mujoco.mj_forward(self.model, self.data)
        previous_height = self.data.body("torso").xpos[2]
        self.data.ctrl = action
        for _ in range(Hop.frame_skip):
            self.mujoco.mj_step(self.model, self.data)
        obs = self.observe()
        self.step_count += 1
        reward = self.data.body("torso").xpos[2] - previous_height + action[0]
        terminated = abs(self.data.joint("hip").qpos[0]) > self.max_angle
        truncated = self.step_count >= Hop.max_episode_steps
        self.has_ended = terminated or truncated
        return obs, reward, terminated, truncated


def get_row(obs, index):
    return {key: values[index] for key, values in obs.items()}


def assert_equals_plain_loop(envs, plain_envs=None, step_count=30):
    """Step all envs and random subsets, and compare every result with that of a `PlainHop`."""
    plain_envs = plain_envs or [PlainHop(envs.seed + rank) for rank in envs.ranks]
    mode = envs.autoreset_mode.name
    rng = np.random.default_rng(0)
    obs, _ = envs.reset()
    for env_id, plain_env in enumerate(plain_envs):
        assert_trees_equal(get_row(obs, env_id), plain_env.reset())
    end_flags = set()
    for step_index in range(step_count):
        env_ids = rng.permutation(envs.num_envs)[: rng.integers(1, envs.num_envs + 1)] if step_index % 3 else None
        stepped_envs = plain_envs if env_ids is None else [plain_envs[env_id] for env_id in env_ids]
        actions = rng.uniform(-1, 1, (len(stepped_envs), 2)).astype(np.float32)
        obs, rewards, terminated, truncated, info = envs.step(actions, env_ids)
        for index, plain_env in enumerate(stepped_envs):
            if plain_env.has_ended:
                expected_obs, *expected_results = plain_env.reset(), 0, False, False
            else:
                expected_obs, *expected_results = plain_env.step(actions[index])
            if plain_env.has_ended and mode == "SAME_STEP":
                assert_trees_equal(info["final_obs"][index], expected_obs)
                expected_obs = plain_env.reset()
            assert_trees_equal(get_row(obs, index), expected_obs)
            assert [rewards[index], terminated[index], truncated[index]] == expected_results
            assert info["contact_count"][index] == plain_env.data.ncon
            end_flags.add((bool(terminated[index]), bool(truncated[index])))
        reset_mask = np.array([plain_env.has_ended for plain_env in plain_envs])
        if mode == "DISABLED" and reset_mask.any():
            obs, _ = envs.reset(options={"reset_mask": reset_mask})
            for env_id in np.flatnonzero(reset_mask):
                assert_trees_equal(get_row(obs, env_id), plain_envs[env_id].reset())
    assert {(True, False), (False, True)} <= end_flags
