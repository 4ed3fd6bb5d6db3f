"""TorchRL's collector, advantage estimator and PPO loss on CartPole."""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import envfactory
from envfactory.adapters import to_torchrl

BATCH_SIZE = 1024

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60 * BATCH_SIZE)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--log-dir", default="runs")
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)

with envfactory.vectorized(
    "Gym_CartPole-v1", args.seed, num_envs=16, gae_gamma=0.99, log_dir=args.log_dir, visdom_name="torchrl_ppo"
) as envs:
    observation_size = envs.single_observation_space.shape[0]
    action_count = int(envs.single_action_space.n)
    actor = ProbabilisticActor(
        TensorDictModule(MLP(observation_size, action_count, num_cells=[64, 64]), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(observation_size, 1, num_cells=[64, 64]))
    estimate_advantages = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    ppo_loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True)
    optimizer = torch.optim.Adam(ppo_loss.parameters(), 1e-3)

    frame_counts = {"frames_per_batch": BATCH_SIZE, "total_frames": args.steps}
    for batch in Collector(to_torchrl(envs), actor, **frame_counts, auto_register_policy_transforms=False):
        with torch.no_grad():
            transitions = estimate_advantages(batch).reshape(-1)
        for _ in range(8):
            for indices in torch.randperm(BATCH_SIZE).chunk(4):
                losses = ppo_loss(transitions[indices])
                optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
        scores = transitions["next", "game_score"][transitions["next", "game_over"]]
        if len(scores):
            print(f"mean return {scores.mean():.1f}", flush=True)
