"""Creates the normalization that `gae_gamma` requests."""

import numpy as np

from envfactory.config.options import Options
from envfactory.execution.executor import BatchSpec
from envfactory.utils import trees
from envfactory.vector.agent_normalization import AgentNormalization, share_statistics_among_agents
from envfactory.vector.device_statistics import DeviceStatistics
from envfactory.vector.normalization import Normalization
from envfactory.vector.normalized_entries import normalizes_rewards, select_normalized_leaves
from envfactory.vector.normalizer import Normalizer


def create_normalization(
    options: Options, batch_spec: BatchSpec, is_training: np.ndarray, normalizer: Normalizer | None
) -> Normalization | None:
    """Return the normalization that `options` request, or None. It shares `normalizer` if that is not None."""
    if options.gae_gamma is None:
        return None
    if normalizer is None:
        space = batch_spec.observation_space
        is_normalized = select_normalized_leaves(options, space, batch_spec.is_float_vector, bool(batch_spec.agents))
        normalizer = Normalizer(space, is_normalized)
        if options.engine == "warp":
            normalizer.observations = trees.map_leaves(
                lambda stats: stats and DeviceStatistics(stats.mean.shape), normalizer.observations
            )
        if batch_spec.agents:
            share_statistics_among_agents(normalizer, batch_spec.agents)
    if batch_spec.agents:
        scales_rewards = normalizes_rewards(options)
        return AgentNormalization(normalizer, options.gae_gamma, is_training, scales_rewards, batch_spec.agents)
    return Normalization(normalizer, options.gae_gamma, is_training, normalizes_rewards(options))
