"""MAPPO in one file: the agents share an actor, which sees one agent's observation, and a critic sees the global state.

python examples/mappo.py
"""

import argparse

import torch
from torch import nn

from envfactory import adapters, evaluate, train_test

HORIZON = 25
EPOCH_COUNT = 6
MINIBATCH_COUNT = 4
GAMMA = 0.9
GAE_LAMBDA = 0.8
CLIP_RANGE = 0.2
ENTROPY_WEIGHT = 0.01
LEARNING_RATE = 2e-3


def build_mlp(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, output_size))


class Team(nn.Module):
    """Observations are (..., agents, features) under "DEFAULT", and (..., features) under "state"."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        agent_count, observation_size = observation_space["DEFAULT"].shape
        self.actor = build_mlp(observation_size, int(action_space.nvec[0]))
        self.critic = build_mlp(observation_space["state"].shape[0], agent_count)  # One value per agent.

    def get_distribution(self, agent_obs):
        return torch.distributions.Categorical(logits=self.actor(agent_obs))

    def predict_actions(self, obs):
        return self.get_distribution(obs["DEFAULT"]).mode


@torch.no_grad()
def collect_batch(envs, team, obs):
    """Run HORIZON steps from `obs`, and return the latest observations and the training batch."""
    transitions = []
    for _ in range(HORIZON):
        distribution = team.get_distribution(obs["DEFAULT"])
        actions = distribution.sample()
        next_obs, rewards, terminated, truncated, info = envs.step(actions)
        # Rewards have one column per agent, and flags one entry per env. The time limit needs the final state's value.
        td_targets = rewards.float() + GAMMA * team.critic(info["final_obs"]["state"]) * ~terminated[:, None]
        dones = (terminated | truncated)[:, None]
        transitions.append((obs["DEFAULT"], obs["state"], actions, distribution.log_prob(actions), td_targets, dones))
        obs = next_obs
    agent_obs, states, actions, log_probs, td_targets, dones = map(torch.stack, zip(*transitions, strict=True))
    values = team.critic(states)
    advantages = td_targets - values
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * GAE_LAMBDA * ~dones[t] * advantages[t + 1]
    columns = (agent_obs, states, actions, log_probs, advantages, advantages + values)
    return obs, [column.flatten(0, 1) for column in columns]


def update_team(team, optimizer, batch):
    for _ in range(EPOCH_COUNT):
        for indices in torch.randperm(len(batch[0])).chunk(MINIBATCH_COUNT):
            agent_obs, states, actions, old_log_probs, advantages, returns = (column[indices] for column in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            distribution = team.get_distribution(agent_obs)
            ratio = (distribution.log_prob(actions) - old_log_probs).exp()
            surrogate = torch.min(ratio * advantages, ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)
            value_loss = 0.5 * (team.critic(states) - returns).square()
            optimizer.zero_grad()
            (value_loss - surrogate - ENTROPY_WEIGHT * distribution.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(team.parameters(), 0.5)
            optimizer.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=400_000)
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--episodes", type=int, default=200, help="for each evaluation")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir", default="runs")
    args = parser.parse_args()
    batch_size = args.num_envs * HORIZON
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The networks are small, and the envs need the cores.
    torch.distributions.Distribution.set_default_validate_args(False)

    options = {"sensors": ["DEFAULT", "state"], "gae_gamma": GAMMA, "backend": args.backend, "log_dir": args.log_dir}
    envs = train_test("PettingZoo_mpe2.simple_spread_v4", args.seed, args.num_envs, 8, visdom_name="mappo", **options)
    with adapters.to_torch(envs[0]) as train, adapters.to_torch(envs[1]) as test:
        print("Random actions:", evaluate(test, lambda obs: test.action_space.sample(), args.episodes))
        team = Team(train.single_observation_space, train.single_action_space)
        optimizer = torch.optim.Adam(team.parameters(), LEARNING_RATE, eps=1e-5)
        obs, _ = train.reset()
        for step in range(0, args.steps, batch_size):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / args.steps)
            obs, batch = collect_batch(train, team, obs)
            update_team(team, optimizer, batch)
            print(f"step {step + batch_size} of {args.steps}", flush=True)
        result = evaluate(test, team.predict_actions, args.episodes)
        print("Trained:", result)
