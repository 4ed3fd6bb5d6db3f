"""PPO teaches the quadruped of custom_robot.xml to walk, under random masses, friction and pushes."""

import argparse

import ppo
import torch

import envfactory
from envfactory.adapters import to_torch
from envfactory.randomization import add_normal, apply_every, scale_uniform

NUM_ENVS = 64
ACTOR_INPUT_SIZE = 27  # The size of Turtle's observation. The critic's fields follow it in the flattened vector.


class Turtle(envfactory.MujocoTask):
    xml_file = "custom_robot.xml"
    frame_skip = 2
    max_episode_steps = 250  # 10 seconds.
    target_speed = 0.7  # Metres per second, along the x axis.

    def reset_state(self, data, rng):
        data.qpos[:, 7:] += rng.uniform(-0.1, 0.1, self.model.nu)

    def compute_observation(self, data):
        """Return what an IMU and joint encoders measure, and the phase of a 2 Hz clock that paces the gait."""
        phase = 4 * self.xp.pi * data.time[:, None]
        clock = [self.xp.sin(phase), self.xp.cos(phase)]
        forward_and_up = [data.body("torso").xmat[:, :3], data.body("torso").xmat[:, 6:]]
        return self.xp.concat([*clock, *forward_and_up, data.qpos[:, 7:], data.qvel[:, 3:]], axis=1)

    def compute_reward(self, data, action):
        speed_reward = 1 - self.xp.abs(data.qvel[:, 0] / self.target_speed - 1)
        heading_reward = data.body("torso").xmat[:, 0]
        drift_cost = self.xp.sum(data.qvel[:, 1:3] ** 2, axis=1)
        rotation_cost = self.xp.sum(data.qvel[:, 3:6] ** 2, axis=1)
        return speed_reward + 0.5 * heading_reward - drift_cost - 0.02 * rotation_cost

    def compute_termination(self, data):
        return data.qpos[:, 2] < 0.07  # The shell, which has no contacts, is about to reach the floor.

    def compute_info(self, data):
        return {"distance": data.qpos[:, 0]}


OPTIONS = {
    "randomize": {
        "model.body_mass": scale_uniform(0.7, 1.3),
        "model.geom_friction": scale_uniform(0.6, 1.4),
        "data.qvel": apply_every(50, add_normal([0.3, 0.3] + [0] * 12)),  # A horizontal push every 2 seconds.
    },
    "sensors": {"DEFAULT": None, "critic": {"fields": ["data.qvel", "model.body_mass", "model.geom_friction"]}},
    "preprocessing_fn": envfactory.transforms.flatten,
    "gae_gamma": ppo.GAMMA,
    "log_info": ["distance"],
    "visdom_name": "custom_robot",
    "vis_interval": None,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--log-dir", default="runs")
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

envs = envfactory.train_test(Turtle, args.seed, NUM_ENVS, 8, log_dir=args.log_dir, **OPTIONS)
with to_torch(envs[0]) as train, to_torch(envs[1]) as test:
    agent = ppo.Agent(train.single_observation_space, train.single_action_space, ACTOR_INPUT_SIZE)
    optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5)
    obs, _ = train.reset()
    for step in range(0, args.steps, NUM_ENVS * ppo.HORIZON):
        print(f"step {step} of {args.steps}", flush=True)
        obs = ppo.train_on_batch(train, agent, optimizer, obs, progress=step / args.steps)
    result = envfactory.evaluate(test, agent.predict_action, 8, videos=1)
print(result)
print(f"Mean distance: {result.info['distance'].mean():.1f} m. Video:", *result.videos)
