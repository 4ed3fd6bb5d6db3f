"""PPO in one file. Start `envfactory dashboard` to watch it learn. After SIGTERM, the same command resumes the run.

python examples/ppo.py
python examples/ppo.py --env Mujoco_InvertedPendulum
python examples/ppo.py --engine warp  # HalfCheetah on a GPU, evaluated with MuJoCo's own physics too
"""

import argparse
import signal
import threading

import gymnasium
import torch
from torch import nn

from envfactory import adapters, evaluate, train_test, vectorized

DEFAULTS = {"env": "Gym_CartPole-v1", "steps": 50_000, "num_envs": 16}
WARP_DEFAULTS = {"env": "Gym_HalfCheetah-v5", "steps": 15_000_000, "num_envs": 2048}
HORIZON = 64
EPOCH_COUNT = 8
MINIBATCH_COUNT = 4
GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP_RANGE = 0.2
LEARNING_RATE = 1e-3


def build_mlp(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, output_size))


class Agent(nn.Module):
    """With `actor_input_size`, the actor sees only that many leading entries of an observation. The critic sees all."""

    def __init__(self, observation_space, action_space, actor_input_size=None):
        super().__init__()
        self.actor_input_size = actor_input_size or observation_space.shape[0]
        self.is_discrete = isinstance(action_space, gymnasium.spaces.Discrete)
        output_size = action_space.n if self.is_discrete else action_space.shape[0]
        self.actor = build_mlp(self.actor_input_size, output_size)
        self.critic = build_mlp(observation_space.shape[0], 1)
        self.log_std = nn.Parameter(torch.full((output_size,), -0.5))
        if not self.is_discrete:
            self.register_buffer("action_low", torch.tensor(action_space.low))
            self.register_buffer("action_high", torch.tensor(action_space.high))

    def get_distribution(self, obs):
        output = self.actor(obs[..., : self.actor_input_size])
        if self.is_discrete:
            return torch.distributions.Categorical(logits=output)
        return torch.distributions.Independent(torch.distributions.Normal(output, self.log_std.exp()), 1)

    def clip_action(self, action):
        if self.is_discrete:
            return action
        return action.clamp(self.action_low, self.action_high)

    def predict_action(self, obs):
        return self.clip_action(self.get_distribution(obs).mode)

    def predict_value(self, obs):
        return self.critic(obs).squeeze(-1)


@torch.no_grad()
def collect_batch(envs, agent, obs):
    """Run HORIZON steps from `obs`, and return the latest observations and the training batch."""
    transitions = []
    for _ in range(HORIZON):
        distribution = agent.get_distribution(obs)
        action = distribution.sample()
        next_obs, reward, terminated, truncated, info = envs.step(agent.clip_action(action))
        # After an episode ends, next_obs belongs to the next episode, so bootstrap from final_obs.
        td_target = reward.float() + GAMMA * agent.predict_value(info["final_obs"]) * ~terminated
        transitions.append((obs, action, distribution.log_prob(action), td_target, terminated | truncated))
        obs = next_obs
    observations, actions, log_probs, td_targets, dones = map(torch.stack, zip(*transitions, strict=True))
    values = agent.predict_value(observations)
    advantages = td_targets - values
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * GAE_LAMBDA * ~dones[t] * advantages[t + 1]
    returns = advantages + values
    return obs, [column.flatten(0, 1) for column in (observations, actions, log_probs, advantages, returns)]


def update_agent(agent, optimizer, batch):
    for _ in range(EPOCH_COUNT):
        for indices in torch.randperm(len(batch[0]), device=batch[0].device).chunk(MINIBATCH_COUNT):
            obs, actions, old_log_probs, advantages, returns = (column[indices] for column in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratio = (agent.get_distribution(obs).log_prob(actions) - old_log_probs).exp()
            surrogate = torch.min(ratio * advantages, ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)
            value_loss = 0.5 * (agent.predict_value(obs) - returns).square()
            optimizer.zero_grad()
            (value_loss - surrogate).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train_on_batch(envs, agent, optimizer, obs, progress):
    """Collect one batch from `obs`, learn from it, and return the latest observations. `progress` is from 0 to 1."""
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - progress)
    obs, batch = collect_batch(envs, agent, obs)
    update_agent(agent, optimizer, batch)
    return obs


def save_checkpoint(path, step, agent, optimizer, envs):
    temporary_path = path.with_suffix(".part")
    rng_states = (torch.get_rng_state(), torch.cuda.get_rng_state_all())
    state = (step, agent.state_dict(), optimizer.state_dict(), rng_states, envs.checkpoint())
    torch.save(state, temporary_path)
    temporary_path.replace(path)


def load_checkpoint(path, agent, optimizer, envs):
    """Restore the training state, and return the step count and the current observations."""
    step, agent_state, optimizer_state, rng_states, env_checkpoint = torch.load(path)
    agent.load_state_dict(agent_state)
    optimizer.load_state_dict(optimizer_state)
    torch.set_rng_state(rng_states[0])
    torch.cuda.set_rng_state_all(rng_states[1])
    obs, _ = envs.restore(env_checkpoint)
    return step, obs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--env", help="an ID whose observation is a vector of floats")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--num-envs", type=int)
    parser.add_argument("--engine", choices=["warp"], help="run the physics and the agent on a GPU")
    parser.add_argument("--device", help="for --engine warp: cuda by default, or cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir", default="runs")
    parser.add_argument("--visdom", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--visdom-server", default="localhost:8097")
    parser.set_defaults(**WARP_DEFAULTS if parser.parse_args().engine else DEFAULTS)
    args = parser.parse_args()
    batch_size = args.num_envs * HORIZON
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # The networks are small, and the envs need the cores.
    torch.distributions.Distribution.set_default_validate_args(False)  # Each check would wait for the GPU.
    stop_requested = threading.Event()  # Checked between updates, where the training state is consistent.
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())

    log_options = {"log_dir": args.log_dir, "visdom": args.visdom, "visdom_server": args.visdom_server}
    options = {"gae_gamma": GAMMA, "engine": args.engine, "device": args.device, "visdom_name": f"ppo_{args.env}"}
    envs = train_test(args.env, args.seed, args.num_envs, 20 if args.engine else 4, **options, **log_options)
    with adapters.to_torch(envs[0]) as train, adapters.to_torch(envs[1]) as test:
        agent = Agent(train.single_observation_space, train.single_action_space).to(train.device)
        optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5)
        checkpoint_path = train.options.log_dir / train.options.visdom_name / f"seed{args.seed}.pt"
        if checkpoint_path.exists():
            start_step, obs = load_checkpoint(checkpoint_path, agent, optimizer, train)
        else:
            start_step = 0
            obs, _ = train.reset()
        for step in range(start_step, args.steps, batch_size):
            if stop_requested.is_set():
                save_checkpoint(checkpoint_path, step, agent, optimizer, train)
                raise SystemExit(f"Stopped at step {step}, and saved {checkpoint_path}.")
            obs = train_on_batch(train, agent, optimizer, obs, progress=step / args.steps)
            print(f"step {step + batch_size} of {args.steps}", flush=True)
        checkpoint_path.unlink(missing_ok=True)
        print(evaluate(test, agent.predict_action, 20))
    if args.engine:
        with adapters.to_torch(vectorized(args.env, args.seed, num_envs=20, gae_gamma=GAMMA)) as cpu_envs:
            cpu_envs.normalizer = envs[0].normalizer
            print("With MuJoCo's own physics:", evaluate(cpu_envs, agent.cpu().predict_action, 20))
