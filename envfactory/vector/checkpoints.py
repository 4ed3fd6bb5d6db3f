"""Collects and restores the content of a checkpoint. `serialization/checkpoint_format.py` encodes it as bytes."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from envfactory.config.options import Options
from envfactory.core.agents import get_reward_shape
from envfactory.core.errors import NoSavedStates
from envfactory.core.transition import Transition
from envfactory.execution.env_requests.settings import ReapplyAttributes, SetResetOptions, warn_about_missing_attributes
from envfactory.execution.env_requests.states import PreloadClasses, SetRestartSeeds
from envfactory.execution.env_requests.videos import GetEpisodeCounts, SetEpisodeCounts
from envfactory.execution.executor import Executor
from envfactory.serialization import checkpoint_format
from envfactory.utils import infos, trees
from envfactory.utils.copying import copy_for_env
from envfactory.utils.infos import InfoBlock
from envfactory.utils.subspaces import iterate_descendants
from envfactory.utils.trees import Tree
from envfactory.vector.checkpoint_migration import migrate_checkpoint
from envfactory.vector.checkpoint_requests import AdoptResetOptions, CheckStates, RestoreAttributes, SaveEnvs
from envfactory.vector.normalization import Normalization
from envfactory.vector.results import ResultBuilder
from envfactory.vector.signature import check_signature, create_run_signature
from envfactory.vector.states import StateManager

logger = logging.getLogger("envfactory")

Content = dict[str, Any]
"""A decoded checkpoint."""


class RestoreResult(NamedTuple):
    obs: Tree
    """The raw observations, before normalization."""
    info: dict[str, Any]
    run_seed: int
    env_seeds: list[int]


class CheckpointManager:
    """Creates and restores the checkpoints of one vector env, which has checked that its envs are idle."""

    def __init__(
        self, options: Options, ranks: range, states: StateManager, executor: Executor, results: ResultBuilder
    ) -> None:
        self._options = options
        self._ranks = ranks
        self._states = states
        self._executor = executor
        self._results = results
        self._env_ids = np.arange(len(ranks))
        self._restore_count = 0
        self._has_warned = False

    def create_checkpoint(self, vector_env: VectorEnv, run_seed: int, env_seeds: list[int]) -> bytes:
        """Return a checkpoint. `vector_env` provides its own random generators."""
        executor = self._executor
        results = self._results
        states, stateful_options = zip(*executor.start_request(SaveEnvs(self._env_ids))(), strict=True)
        errors = [state for state in states if isinstance(state, NoSavedStates)]
        if errors and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%d envs will begin new episodes when this checkpoint is restored. %s", len(errors), errors[0]
            )
        changed_options = {env_id: options for env_id, options in enumerate(stateful_options) if options is not None}
        content = {
            "arguments": create_run_signature(self._options, self._ranks),
            "signatures": [
                [signature, env_ids] for signature, env_ids in trees.group_by_identity(self._states.signatures)
            ],
            "envs": [None if isinstance(state, NoSavedStates) else state for state in states],
            "running": list(map(results.get_state, self._env_ids.tolist())),
            "games": list(executor.start_request(GetEpisodeCounts(self._env_ids))()),
            "attributes": executor.assignment_log.attributes,
            "reset_options": executor.assignment_log.reset_options | changed_options,
            "normalizer": results.normalization.normalizer.get_state() if results.normalization else None,
            **results.progress.get_state(),
            "steps": results.statistics.vector_step_count,
            "restores": self._restore_count,
            "seed": run_seed,
            "seeds": env_seeds,
            "streams": [rng.bit_generator.state for rng in _get_rngs(vector_env)],
            "subspace_rngs": {path: rng.bit_generator.state for path, rng in _get_subspace_rngs(vector_env).items()},
        }
        return checkpoint_format.dumps(content)

    def load(self, data: bytes) -> Content:
        """Decode a checkpoint of any format, and raise `ValueError` if it was created with other arguments."""
        content = checkpoint_format.loads(data)
        if checkpoint_format.get_version(data) == 1:
            content = migrate_checkpoint(content, self._options, self._ranks, self._states.migrate_signature)
        check_signature(content["arguments"], create_run_signature(self._options, self._ranks), "This checkpoint")
        if self._results.rollouts and "rollout" not in content["running"][0]:
            raise ValueError("This checkpoint has no rollouts. Create the env without record_rollouts to restore it.")
        for saved_signature, env_ids in content["signatures"]:
            for expected_signature, _ in trees.group_by_identity(self._states.signatures[env_ids]):
                check_signature(saved_signature, expected_signature, "This checkpoint")
        return content

    def check_states(self, content: Content) -> None:
        """Raise with nothing changed if a simulator rejects a state, for example after its model file has changed."""
        assigned_values = (
            content["attributes"],
            content["reset_options"],
        )  # The states may hold objects that came from these.
        self._executor.start_request(PreloadClasses.from_dict(dict.fromkeys(self._env_ids.tolist(), assigned_values)))()
        states = {env_id: state for env_id, state in enumerate(content["envs"]) if state is not None}
        if states:
            self._executor.start_request(CheckStates.from_dict(states))()
            env_id = min(states)  # A batch need not define `check_state`, but its `set_state` raises before any change.
            self._executor.set_state(np.array([env_id]), trees.make_object_array([states[env_id]]))

    def restore(self, content: Content, vector_env: VectorEnv) -> RestoreResult:
        """Load the saved envs, and start new episodes in those that have no state."""
        executor = self._executor
        results = self._results
        env_ids = self._env_ids
        states = content["envs"]
        is_restarted = np.array([state is None for state in states])
        fresh_seeds = self._create_fresh_seeds(content)
        transition = Transition.make_empty(len(env_ids), get_reward_shape(executor.batch_spec.agents))

        executor.start_request(SetEpisodeCounts(env_ids, trees.make_object_array(content["games"])))()
        executor.start_request(
            SetResetOptions(env_ids, trees.make_object_array(list(map(content["reset_options"].get, env_ids.tolist()))))
        )()
        executor.start_request(SetRestartSeeds(env_ids, trees.make_object_array(fresh_seeds)))()
        if is_restarted.any():
            self._restart_envs(content, env_ids[is_restarted], fresh_seeds, transition)
        if not is_restarted.all():
            self._load_envs(content, env_ids[~is_restarted], transition)
        transition.obs = executor.get_latest_obs()

        # This moves log files, so it runs after every operation on the envs that can fail.
        with results.progress.restore_state(content, is_restarted):
            _, info = results.build_reset_result(env_ids, transition, transition.obs)
            for env_id in env_ids[~is_restarted].tolist():
                state = states[env_id]
                results.set_state(
                    env_ids[env_id : env_id + 1], content["running"][env_id], state["obs"], state["ended"]
                )
        if results.agent_infos:
            info |= results.agent_infos.copy_entries()
        if results.first_step_marker:
            results.first_step_marker.mark_restore(info)
        if results.normalization and not self._uses_training_statistics(results.normalization):
            results.normalization.normalizer.set_state(content["normalizer"])
        _restore_rngs(vector_env, content)
        self._restore_count = content["restores"] + 1
        env_seeds = [
            fresh_seeds[env_id] if is_restarted[env_id] else seed for env_id, seed in enumerate(content["seeds"])
        ]
        return RestoreResult(executor.get_latest_obs(), info, content["seed"], env_seeds)

    def _create_fresh_seeds(self, content: Content) -> list[int]:
        """Return seeds that are the same for every restore of one checkpoint, and that its run has not used."""
        entropy = [content["seed"], self._ranks.start, content["steps"], content["restores"] + 1]
        return (np.random.SeedSequence(entropy).generate_state(len(self._env_ids)) >> 1).tolist()

    def _restart_envs(
        self, content: Content, env_ids: np.ndarray, seeds: Sequence[int], transition: Transition
    ) -> None:
        """Reset `env_ids`, and add their infos and clips to `transition`."""
        warn_about_missing_attributes(
            self._executor.start_request(ReapplyAttributes.from_dict(_get_attributes(content, env_ids)))()
        )
        result = self._executor.start_reset(env_ids, [seeds[env_id] for env_id in env_ids.tolist()], None, False)()
        transition.infos += [InfoBlock(env_ids[block.rows], block.info) for block in result.infos]
        transition.infos.append(InfoBlock(env_ids, {infos.RESTARTED_PLACEHOLDER_KEY: np.ones(len(env_ids), bool)}))
        transition.clips = [*transition.clips, *result.clips]

    def _load_envs(self, content: Content, env_ids: np.ndarray, transition: Transition) -> None:
        """Set the states of `env_ids` without a reset, and add their infos and clips to `transition`."""
        executor = self._executor
        states = trees.make_object_array(content["envs"])[env_ids]
        transition.clips = [*transition.clips, *executor.set_state(env_ids, states).clips]
        attributes = _get_attributes(content, env_ids)
        if any(attributes.values()):
            # A state omits unsaved attributes, whose owners may exist only now. For the others it has newer values.
            executor.start_request(RestoreAttributes.from_dict(attributes))()
            executor.set_state(env_ids, states)
        executor.assignment_log.attributes |= attributes
        executor.start_request(AdoptResetOptions(env_ids))()
        transition.infos.append(InfoBlock(env_ids, [copy_for_env(state.get("info", {})) for state in states]))

    def _uses_training_statistics(self, normalization: Normalization) -> bool:
        """Return whether this is the test env of `train_test`, whose training env already has statistics."""
        options = self._options
        return options.num_train > 0 and options.is_validation(self._ranks.start) and normalization.has_statistics()


def _get_attributes(content: Content, env_ids: np.ndarray) -> dict[int, dict[str, Any]]:
    return {env_id: content["attributes"].get(env_id, {}) for env_id in env_ids.tolist()}


def _get_leaf_spaces(vector_env: VectorEnv) -> list[Space]:
    action_spaces = (vector_env.action_space, vector_env.single_action_space)
    return list(trees.iterate_leaves(tuple(map(trees.space_to_tree, action_spaces))))


def _get_rngs(vector_env: VectorEnv) -> list[np.random.Generator]:
    """Return the generators of the vector env and of its action spaces."""
    return [vector_env.np_random, *(space.np_random for space in _get_leaf_spaces(vector_env))]


def _get_subspace_rngs(vector_env: VectorEnv) -> dict[str, np.random.Generator]:
    """Return the generators inside its Sequence, Graph and OneOf action spaces, by path."""
    return {
        path: subspace.np_random
        for index, space in enumerate(_get_leaf_spaces(vector_env))
        for path, subspace in iterate_descendants(space, str(index))
    }


def _restore_rngs(vector_env: VectorEnv, content: Content) -> None:
    for rng, state in zip(_get_rngs(vector_env), content["streams"], strict=True):
        rng.bit_generator.state = state
    subspace_rngs = _get_subspace_rngs(vector_env)
    for path, state in content["subspace_rngs"].items():
        subspace_rngs[path].bit_generator.state = state
