"""PPO learns Connect Four against earlier copies of itself, and is then evaluated against a random player.

python examples/self_play.py
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn

from envfactory import adapters, evaluate, train_test

HORIZON = 32
EPOCH_COUNT = 3
MINIBATCH_COUNT = 8
GAMMA = 0.95
GAE_LAMBDA = 0.8
CLIP_RANGE = 0.2
ENTROPY_WEIGHT = 0.03
LEARNING_RATE = 2e-3
SNAPSHOT_INTERVAL = 4
"""The number of updates after which a copy of the agent joins the opponents."""


class Agent(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        input_size = int(np.prod(observation_space["DEFAULT"].shape))
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(input_size, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU())
        self.actor = nn.Linear(64, observation_space["action_mask"].n)
        self.critic = nn.Linear(64, 1)

    def forward(self, board, action_mask):
        """Return the distribution over the legal moves, and the value of the position."""
        features = self.body(board.float())
        logits = self.actor(features).masked_fill(action_mask == 0, -1e9)
        return torch.distributions.Categorical(logits=logits), self.critic(features).squeeze(-1)

    def predict_action(self, obs):
        return self(obs["DEFAULT"], obs["action_mask"])[0].mode


def make_snapshot_policy(agent):
    """Return an opponent that keeps the current weights of `agent`. An opponent takes and returns NumPy arrays."""
    snapshot = copy.deepcopy(agent).requires_grad_(False)
    return lambda obs: snapshot(torch.tensor(obs["DEFAULT"]), torch.tensor(obs["action_mask"]))[0].sample().numpy()


def make_random_policy(rng):
    return lambda obs: (obs["action_mask"] * rng.uniform(1, 2, obs["action_mask"].shape)).argmax(axis=1)


@torch.no_grad()
def collect_batch(envs, agent, obs):
    """Make HORIZON moves from `obs`, and return the latest observations and the training batch."""
    transitions = []
    for _ in range(HORIZON):
        distribution, value = agent(obs["DEFAULT"], obs["action_mask"])
        action = distribution.sample()
        next_obs, reward, terminated, _, _ = envs.step(action)  # It includes the opponent's reply, and so a loss.
        log_prob = distribution.log_prob(action)
        transitions.append((obs["DEFAULT"], obs["action_mask"], action, log_prob, value, reward.float(), terminated))
        obs = next_obs
    boards, masks, actions, log_probs, values, rewards, dones = map(torch.stack, zip(*transitions, strict=True))
    next_values = torch.cat([values[1:], agent(obs["DEFAULT"], obs["action_mask"])[1][None]])
    advantages = rewards + GAMMA * next_values * ~dones - values
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * GAE_LAMBDA * ~dones[t] * advantages[t + 1]
    columns = (boards, masks, actions, log_probs, advantages, advantages + values)
    return obs, [column.flatten(0, 1) for column in columns]


def update_agent(agent, optimizer, batch):
    for _ in range(EPOCH_COUNT):
        for indices in torch.randperm(len(batch[0])).chunk(MINIBATCH_COUNT):
            boards, masks, actions, old_log_probs, advantages, returns = (column[indices] for column in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            distribution, values = agent(boards, masks)
            ratio = (distribution.log_prob(actions) - old_log_probs).exp()
            surrogate = torch.min(ratio * advantages, ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)
            value_loss = 0.5 * (values - returns).square()
            optimizer.zero_grad()
            (value_loss - surrogate - ENTROPY_WEIGHT * distribution.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000, help="the learner's moves")
    parser.add_argument("--num-envs", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=2000, help="for the evaluation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir", default="runs")
    args = parser.parse_args()
    batch_size = args.num_envs * HORIZON
    rng = np.random.default_rng(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The network is small, and the envs need the cores.
    torch.distributions.Distribution.set_default_validate_args(False)

    options = {"sensors": ["DEFAULT", "action_mask"], "log_dir": args.log_dir, "visdom_name": "self_play"}
    games = train_test("Envpool_ConnectFour-v1", args.seed, args.num_envs, 100, **options)
    agent = Agent(games[0].single_observation_space)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5)
    opponents = [make_snapshot_policy(agent)]
    with (
        adapters.to_torch(adapters.add_opponent(games[0], opponents[0])) as train,
        adapters.to_torch(adapters.add_opponent(games[1], make_random_policy(rng))) as test,
    ):
        obs, _ = train.reset()
        for update, step in enumerate(range(0, args.steps, batch_size), 1):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / args.steps)
            obs, batch = collect_batch(train, agent, obs)
            update_agent(agent, optimizer, batch)
            if update % SNAPSHOT_INTERVAL == 0:
                opponents.append(make_snapshot_policy(agent))
            train.set_opponent(rng.choice(opponents))  # Old copies keep the agent from forgetting how to beat them.
            print(f"step {step + batch_size} of {args.steps}", flush=True)
        result = evaluate(test, agent.predict_action, args.episodes)
        print("Against a random player:", result)
