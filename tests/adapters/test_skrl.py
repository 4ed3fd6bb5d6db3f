"""skrl needs no adapter: its `wrap_env` takes any Gymnasium vector env."""

import torch
from skrl.agents.torch.ppo import PPO
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed

from envfactory import evaluate, train_test
from envfactory.adapters import to_torch


def make_model(mixin, env, output_size):
    class Network(mixin, Model):
        def __init__(self):
            Model.__init__(self, observation_space=env.observation_space, action_space=env.action_space, device="cpu")
            mixin.__init__(self)
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, output_size))

        def compute(self, inputs, role):
            return self.layers(inputs["observations"]), {}

    return Network()


def test_ppo_learns_cartpole(single_thread):
    set_seed(0)
    train_envs, test_envs = train_test("Gym_CartPole-v1", 0, 32, 8, max_episode_steps=200)
    with train_envs, test_envs:
        env = wrap_env(train_envs)
        models = {"policy": make_model(CategoricalMixin, env, 2), "value": make_model(DeterministicMixin, env, 1)}
        agent = PPO(
            models=models,
            memory=RandomMemory(memory_size=32, num_envs=env.num_envs, device="cpu"),
            observation_space=env.observation_space,
            action_space=env.action_space,
            device="cpu",
            cfg={"rollouts": 32, "learning_rate": 3e-3, "experiment": {"write_interval": 0, "checkpoint_interval": 0}},
        )

        def compute_mean_return():
            return evaluate(to_torch(test_envs), lambda obs: models["policy"].layers(obs).argmax(1), 8).returns.mean()

        assert compute_mean_return() < 60
        config = {"timesteps": 640, "headless": True, "disable_progressbar": True, "close_environment_at_exit": False}
        SequentialTrainer(env=env, agents=agent, cfg=config).train()
        assert compute_mean_return() > 150
