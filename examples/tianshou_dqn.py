"""tianshou's DQN on CartPole, with a training and a test collector."""

import argparse

import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import envfactory
from envfactory.adapters import to_tianshou

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--log-dir", default="runs")
args = parser.parse_args()
np.random.seed(args.seed)
torch.manual_seed(args.seed)
torch.set_num_threads(1)

train, test = envfactory.train_test(
    "Gym_CartPole-v1", args.seed, num_train=10, num_test=5, log_dir=args.log_dir, visdom_name="tianshou_dqn"
)
with train, test:
    action_space = train.single_action_space
    net = Net(
        state_shape=train.single_observation_space.shape, action_shape=int(action_space.n), hidden_sizes=[128, 128]
    )
    policy = DiscreteQLearningPolicy(model=net, action_space=action_space, eps_training=0.1)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), n_step_return_horizon=3, target_update_freq=100)
    buffer = VectorReplayBuffer(20_000, train.num_envs)
    result = dqn.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(dqn, to_tianshou(train), buffer, exploration_noise=True),
            test_collector=Collector(dqn, to_tianshou(test)),
            max_epochs=4,
            epoch_num_steps=args.steps // 4,
            collection_step_num_env_steps=10,
            update_step_num_gradient_steps_per_sample=0.1,
            test_step_num_episodes=5,
            show_progress=False,
        )
    )
    print(f"best test return {result.best_reward:.1f}")
