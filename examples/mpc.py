"""Swing up a pole with model-predictive control: simulate many action sequences, and follow the best.

python examples/mpc.py
"""

import argparse

import numpy as np

import envfactory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="dm_cartpole.swingup")
parser.add_argument("--candidates", type=int, default=128, help="number of action sequences simulated per step")
parser.add_argument("--horizon", type=int, default=25, help="length of each sequence, in steps")
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def simulate_returns(planning_envs, state, candidates):
    """Run each candidate action sequence from `state`, and return its total reward until the episode ends."""
    planning_envs.set_state(state)
    returns = np.zeros(planning_envs.num_envs)
    is_running = np.ones(planning_envs.num_envs, bool)
    for actions in candidates:
        _, reward, terminated, truncated, _ = planning_envs.step(actions)
        returns += reward * is_running
        is_running &= ~(terminated | truncated)
    return returns


options = {"env_id": args.env, "seed": args.seed, "addl_repeat_count": 4}
with (
    envfactory.vectorized(**options) as env,
    envfactory.vectorized(**options, num_envs=args.candidates) as planning_envs,
):
    action_space = env.single_action_space
    rng = np.random.default_rng(args.seed)
    plan = np.zeros((args.horizon, *action_space.shape))
    noise_scales = np.linspace(0, 1, args.candidates)[:, None] ** 2  # Candidate 0 is the previous plan, with no noise.
    rewards = []
    env.reset()
    for _ in range(args.steps):
        noise = noise_scales * rng.normal(size=(args.horizon, args.candidates, *action_space.shape))
        candidates = np.clip(plan[:, None] + noise, action_space.low, action_space.high)
        returns = simulate_returns(planning_envs, env.get_state()[0], candidates)
        best_actions = candidates[:, returns.argmax()]
        _, reward, _, _, _ = env.step(best_actions[:1])
        rewards.append(reward[0] / env.options.repeat)
        plan = np.concatenate([best_actions[1:], best_actions[-1:]])

print(f"Reward per step: {np.mean(rewards[:10]):.2f} at first, and at least {min(rewards[-50:]):.2f} in the last 50")
