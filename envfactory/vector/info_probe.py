"""Collects sample infos from temporary envs, for the adapters that must declare their outputs before the first step."""

import copy
import dataclasses
import itertools
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode

from envfactory.config.options import Options
from envfactory.core.agents import ACTION_MASK_KEY
from envfactory.run import RankGroup, Run
from envfactory.utils import trees
from envfactory.vector.env import FactoryVectorEnv
from envfactory.vector.single_agent_view import SingleAgentView

PROBE_STEP_COUNT = 2


def collect_sample_infos(envs: FactoryVectorEnv | SingleAgentView) -> list[dict[str, Any]]:
    """Return the vector infos of a reset and of a few steps, for each task of `envs`, which does not change."""
    if isinstance(envs, SingleAgentView):
        return [envs.convert_sample_info(info) for info in collect_sample_infos(envs.multi_agent_env.unwrapped) if info]
    run = envs._run
    options = run.options
    sample_infos = []
    for _, rank_iterator in itertools.groupby(
        envs.ranks, lambda rank: (options.get_task_index(rank), options.is_validation(rank))
    ):
        task_ranks = list(rank_iterator)
        simulator = copy.copy(run.get_simulator(task_ranks[0]))
        simulator.options = _make_probe_options(simulator.options)
        last_rank = task_ranks[0] if simulator.traits().is_divisible else task_ranks[-1]
        ranks = range(task_ranks[0], last_rank + 1)
        probe_run = Run(_make_probe_options(options), run.env_ids, [RankGroup(options.ranks, simulator)])
        with FactoryVectorEnv(probe_run, ranks, None) as probe:
            sample_infos += _run_probe(probe)
    return sample_infos


def _make_probe_options(options: Options) -> Options:
    """Return `options` without those that would write, warn, wait for a cluster or hide a failure."""
    return dataclasses.replace(
        options,
        backend="process" if options.backend == "ray" else options.backend,
        ray_options={},
        on_crash="raise",
        video_enabled=False,
        log_info={},
    )


def _run_probe(probe: FactoryVectorEnv) -> list[dict[str, Any]]:
    leaf_spaces = trees.space_to_tree(probe.action_space)
    info = probe.reset()[1]
    sample_infos = [info]
    for _ in range(PROBE_STEP_COUNT):
        if probe.agents and ACTION_MASK_KEY in info:
            actions = trees.map_leaves(_get_first_legal_action, leaf_spaces, info[ACTION_MASK_KEY])
        else:
            actions = trees.map_leaves(_get_neutral_action, leaf_spaces)
        info = probe.step(actions)[4]
        sample_infos += [info, info.get("final_info", {})]
        if "episode" in info and probe.autoreset_mode is AutoresetMode.DISABLED:
            break
    return sample_infos


def _get_first_legal_action(space: Any, masks: np.ndarray) -> np.ndarray:
    return masks.argmax(axis=-1) + (space.start if isinstance(space, spaces.MultiDiscrete) else space.low)


def _get_neutral_action(space: Space) -> np.ndarray:
    """Return the actions closest to 0 in a batched space."""
    if isinstance(space, spaces.MultiDiscrete):
        return np.clip(0, space.start, space.start + space.nvec - 1)
    if isinstance(space, spaces.Box):
        return np.zeros_like(space.low).clip(space.low, space.high)
    return space.sample()
