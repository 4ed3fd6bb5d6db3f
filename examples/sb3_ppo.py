"""Stable-Baselines3's PPO on CartPole, evaluated on test envs that use the training normalization statistics."""

import argparse

import torch
from stable_baselines3 import PPO

import envfactory
from envfactory.adapters import to_sb3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--log-dir", default="runs")
args = parser.parse_args()
torch.set_num_threads(1)

train, test = envfactory.train_test(
    "Gym_CartPole-v1", args.seed, num_train=8, num_test=4, gae_gamma=0.99, log_dir=args.log_dir, visdom_name="sb3_ppo"
)
with train, test:
    model = PPO("MlpPolicy", to_sb3(train), n_steps=128, batch_size=256, learning_rate=1e-3, seed=args.seed)
    model.learn(args.steps)
    print(envfactory.evaluate(test, lambda obs: model.predict(obs, deterministic=True)[0], 20))
