"""Evaluating a policy on a fixed number of complete episodes, with no bias towards short ones."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envfactory.config.validation import check_flag, check_int
from envfactory.core.agents import AGENT_RETURNS_KEY
from envfactory.core.errors import EnvError, require_module
from envfactory.utils import infos, trees
from envfactory.utils.actions import make_action_checker
from envfactory.vector.env import FactoryVectorEnv
from envfactory.vector.evaluation_result import TRAINING_SPLIT, VALIDATION_SPLIT, Evaluation
from envfactory.vector.evaluation_videos import capture_clips, save_videos
from envfactory.vector.single_agent_view import EpisodeList, SingleAgentView

MAX_CONSECUTIVE_CRASHES = 20
"""An episode that a crash interrupts is run again, until one env has crashed this many times in a row."""

RecurrentPolicy = Callable[[Any, np.ndarray], Any]
EpisodeValues = dict[str, Any]
BaseEnv = FactoryVectorEnv | SingleAgentView


def evaluate(
    envs: Any,
    policy: Callable[..., Any],
    episodes: int,
    *,
    seed: int | None = None,
    videos: int = 0,
    recurrent: bool = False,
) -> Evaluation:
    """Reset `envs` and run `policy` for a fixed number of complete episodes.

    Each env's episode count is fixed in advance, so short episodes are not favoured. A return sums the simulator's own
    rewards, without clipping, normalization or `reward_fn`.

    Args:
        envs: An env from `vectorized`, `train_test`, `from_vector_env`, `flatten_agents`, `add_opponent`, `to_torch`,
            `to_jax`, `to_rsl_rl` or `to_sb3`. It may be inside Gymnasium's vector wrappers or, for `to_sb3`,
            Stable-Baselines3's.
        policy: A function `policy(obs) -> actions` in the format of `envs`, with one row per env.
        episodes: The number of episodes. They are divided equally between training and validation envs, and then
            between tasks.
        seed: The seed for `envs.reset`.
        videos: The number of episodes to record, starting with the first.
        recurrent: If true, the call is `policy(obs, starts)`, where `starts` marks the first observations of episodes.

    Returns:
        The return, length and logged info entries of each episode, with their statistics. A multi-agent env and
        `add_opponent` add each agent's return, and with two agents the rates of wins, draws and losses.

    Raises:
        TypeError: `envs` is not one of the supported types, or `policy` is not callable.
        ValueError: `episodes`, `seed` or `videos` is out of range.
        EnvError: An env raised an exception, or crashed in 20 consecutive episodes.

    Example:
        >>> import envfactory
        >>> with envfactory.vectorized("Gym_CartPole-v1", num_envs=4) as envs:
        ...     print(evaluate(envs, lambda obs: (obs[:, 3] + obs[:, 2] > 0).astype(int), 4, seed=1))
        Gym_CartPole-v1: return 500 (95%: 500 to 500), length 500, over 4 episodes
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function from observations to actions, not {policy!r}.")
    episodes = check_int("episodes", episodes, 1)
    videos = check_int("videos", videos, 0, episodes)
    if videos:
        require_module("av", "video")
    if seed is not None:
        seed = check_int("seed", seed)
    recurrent_policy = policy if check_flag("recurrent", recurrent) else lambda obs, starts: policy(obs)
    envs, recurrent_policy = _convert_adapter(envs, recurrent_policy)
    base_env = _get_base_env(envs)
    if base_env.device:
        recurrent_policy = _adapt_device_policy(recurrent_policy, base_env.device)

    env_splits = [VALIDATION_SPLIT if is_validation else TRAINING_SPLIT for is_validation in base_env.is_validation]
    env_ids = _assign_episodes(base_env, env_splits, episodes)
    episode_counts = np.bincount(env_ids, minlength=base_env.num_envs)
    frozen_normalizer = base_env.normalizer.freeze_temporarily() if base_env.normalizer else contextlib.nullcontext()
    with frozen_normalizer, capture_clips(base_env, env_ids[:videos]) as clips:
        statistics_by_env = _run_episodes(envs, base_env, recurrent_policy, episode_counts, seed)
    video_paths = save_videos(base_env, clips)

    statistics = [statistics_by_env[env_id].pop(0) for env_id in env_ids]
    columns = {key: np.array([episode[key] for episode in statistics]) for key in statistics[0]}
    env_tasks = base_env.tasks
    return Evaluation(
        returns=columns.pop("r"),
        lengths=columns.pop("l"),
        agents=_get_scored_agents(base_env),
        agent_returns=columns.pop(AGENT_RETURNS_KEY) if _get_scored_agents(base_env) else None,
        info=columns,
        tasks=tuple(env_tasks[env_id] for env_id in env_ids),
        splits=tuple(env_splits[env_id] for env_id in env_ids),
        video_paths=tuple(map(video_paths.get, range(episodes))),
    )


def _convert_adapter(envs: Any, policy: RecurrentPolicy) -> tuple[Any, RecurrentPolicy]:
    """Return a Gymnasium vector env and a policy for it, if `envs` is an adapter, or else the arguments.

    The methods are looked up on the types, because the trainers' wrappers forward unknown attributes.
    """
    if hasattr(type(envs), "adapt_policy"):
        return envs.vector_env, envs.adapt_policy(policy)
    adapter: Any = getattr(envs, "unwrapped", None)
    if hasattr(type(adapter), "create_gymnasium_view"):
        return adapter.create_gymnasium_view(envs), policy
    return envs, policy


def _adapt_device_policy(policy: RecurrentPolicy, device: str) -> RecurrentPolicy:
    """Return a policy that runs without gradients, and whose `starts` are a tensor as its observations are."""
    import torch

    return torch.no_grad()(lambda obs, starts: policy(obs, trees.upload_tree(starts, device)))


def _get_scored_agents(envs: BaseEnv) -> tuple[str, ...]:
    """Return the agents whose returns `info["episode"]` has."""
    return envs.scored_agents if isinstance(envs, SingleAgentView) else envs.agents


def _get_base_env(envs: Any) -> BaseEnv:
    if isinstance(envs, VectorEnv) and isinstance(envs.unwrapped, BaseEnv):
        return envs.unwrapped
    hint = " Pass its vector_env." if hasattr(envs, "vector_env") else ""
    raise TypeError(
        "evaluate takes an env from vectorized(), train_test(), from_vector_env(), to_torch(), to_jax(), to_rsl_rl() "
        f"or to_sb3(), not {envs!r}.{hint}"
    )


def _assign_episodes(envs: BaseEnv, env_splits: Sequence[str], episode_count: int) -> list[int]:
    """Return the env ID for each episode, by round robin over splits, then tasks, then entries of `env_id`, then envs.

    The entries count separately because an ID that is listed twice may have different settings each time.
    """
    groups: dict[str, dict[str, dict[int, list[int]]]] = {}
    for env_id, (split, task, rank) in enumerate(zip(env_splits, envs.tasks, envs.ranks, strict=True)):
        entries = groups.setdefault(split, {}).setdefault(task, {})
        entries.setdefault(envs.options.get_task_index(rank), []).append(env_id)
    return list(itertools.islice(_cycle_env_ids(groups), episode_count))


def _cycle_env_ids(group: dict[Any, Any] | Iterable[int]) -> Iterator[int]:
    """Return an endless iterator over nested groups of env IDs, alternating between the subgroups at each level."""
    if not isinstance(group, dict):
        return itertools.cycle(group)
    return map(next, itertools.cycle([_cycle_env_ids(subgroup) for subgroup in group.values()]))


def _run_episodes(
    envs: Any, base_env: BaseEnv, policy: RecurrentPolicy, episode_counts: np.ndarray, seed: int | None
) -> list[list[EpisodeValues]]:
    """Return the statistics of each env's episodes.

    An env that has finished its episodes is no longer stepped, unless `envs` is a wrapper or can only step all envs.
    """
    from tqdm import tqdm

    env_count = base_env.num_envs
    steps_all_envs = envs is not base_env or not base_env.supports_partial_step
    autoreset_mode = envs.metadata["autoreset_mode"]  # An adapter may differ from the env that it wraps.
    keys = ["r", "l", *base_env.logged_info_keys]
    if _get_scored_agents(base_env):
        keys.append(AGENT_RETURNS_KEY)
    check_actions = make_action_checker(base_env.single_action_space, device=base_env.device)
    leaf_spaces = trees.space_to_tree(base_env.single_observation_space)
    all_env_ids = np.arange(env_count)

    statistics_by_env: list[list[EpisodeValues]] = [[] for _ in range(env_count)]
    remaining_counts = episode_counts.copy()
    crash_counts = np.zeros(env_count, int)
    starts = np.ones(env_count, bool)
    ended = np.zeros(env_count, bool)
    unplayed_episodes: EpisodeList = []

    def record_episodes(env_ids: np.ndarray, info: Any) -> None:
        episodes = [(env_ids[row], episode) for row, episode in _read_episodes(info).items()]
        for env_id, episode in episodes + unplayed_episodes:
            crash_counts[env_id] = 0
            if remaining_counts[env_id]:
                remaining_counts[env_id] -= 1
                statistics_by_env[env_id].append({key: episode.get(key, math.nan) for key in keys})
                progress_bar.update()
        unplayed_episodes.clear()

    total = int(episode_counts.sum())
    with contextlib.ExitStack() as stack:
        progress_bar = stack.enter_context(
            tqdm(total=total, desc="Evaluating", unit=" episodes", leave=False, disable=None)
        )
        if isinstance(base_env, SingleAgentView):
            stack.enter_context(base_env.collect_unplayed_episodes(unplayed_episodes))
        obs, info = envs.reset(seed=seed)
        record_episodes(all_env_ids, {})
        while remaining_counts.any():
            is_needed = remaining_counts > 0
            if isinstance(base_env, SingleAgentView):
                is_needed = base_env.expand_to_whole_envs(is_needed)
            if steps_all_envs or is_needed.all():
                env_ids = all_env_ids
                obs, _, terminated, truncated, info = envs.step(policy(obs, starts))
            else:
                env_ids = np.flatnonzero(is_needed)
                actions = check_actions(
                    policy(trees.copy_leaves(obs) if base_env.device else trees.copy_tree(obs), starts), env_count
                )
                new_obs, _, terminated, truncated, info = envs.step(trees.take_rows(actions, env_ids), env_ids)
                obs = _replace_rows(leaf_spaces, obs, env_ids, new_obs)

            terminated, truncated = trees.download_tree((terminated, truncated))
            # Only a crash truncates an episode without reporting statistics, which reset this count.
            crash_counts[env_ids] += np.asarray(truncated)
            record_episodes(env_ids, info)
            _check_crash_counts(crash_counts, base_env.ranks)

            previously_ended = ended
            ended = np.zeros(env_count, bool)
            ended[env_ids] = terminated | truncated
            starts = previously_ended if autoreset_mode is AutoresetMode.NEXT_STEP else ended.copy()
            if autoreset_mode is AutoresetMode.DISABLED:
                reset_mask = ended & ((remaining_counts > 0) | steps_all_envs)
                if reset_mask.any():
                    obs, info = envs.reset(options={"reset_mask": reset_mask})
                    record_episodes(
                        all_env_ids, info
                    )  # An Atari episode can end in the no-op frames after a lost life.
    return statistics_by_env


def _check_crash_counts(crash_counts: np.ndarray, ranks: Sequence[int]) -> None:
    if crash_counts.max() >= MAX_CONSECUTIVE_CRASHES:
        rank = ranks[int(crash_counts.argmax())]
        raise EnvError(
            f"evaluate() aborted: the env of rank {rank} crashed in {MAX_CONSECUTIVE_CRASHES} consecutive episodes "
            "(on_crash='restart').",
            [rank],
        )


def _read_episodes(info: Any) -> dict[int, EpisodeValues]:
    """Return `info["episode"]` by row. `info` is a list with Gymnasium's `DictInfoToList` and Stable-Baselines3."""
    if isinstance(info, list):
        return {row: row_info["episode"] for row, row_info in enumerate(info) if "episode" in row_info}
    rows = np.flatnonzero(info.get("_episode", ())).tolist()
    return {row: infos.get_env_info(info["episode"], row) for row in rows}


def _replace_rows(leaf_spaces: Any, obs: Any, rows: np.ndarray, new_obs: Any) -> Any:
    def replace_leaf_rows(_: Any, values: Any, new_values: Any) -> Any:
        if isinstance(values, tuple):  # Gymnasium batches values that have no fixed size as tuples.
            return tuple(replace_leaf_rows(None, trees.make_object_array(values), trees.make_object_array(new_values)))
        trees.put_rows(values, rows, new_values)
        return values

    return trees.map_leaves(replace_leaf_rows, leaf_spaces, obs, new_obs)
