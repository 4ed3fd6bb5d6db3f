"""A batch over a vector env that steps all its envs at once and, unless that is disabled, resets them itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from envfactory.core.batch import Batch, Camera, Start, Step
from envfactory.core.batch_features import call_attribute
from envfactory.core.errors import OptionError
from envfactory.core.protocols import CallArguments
from envfactory.simulators.vector_env import conversion
from envfactory.simulators.vector_env.inspection import get_autoreset_mode, get_step_limit
from envfactory.single_env.rendering import render_frame
from envfactory.utils import infos, trees
from envfactory.utils.dtypes import make_stack_fn
from envfactory.utils.trees import Tree
from envfactory.utils.vector_wrappers import reset_through_wrappers


class VectorEnvBatch(Batch):
    """Separates the env's automatic resets from its steps, so that the pipeline applies its own autoreset mode.

    When the env starts an episode during a step, `reset` returns the first observation from that step's result. Any
    other reset of only some envs uses `options["reset_mask"]`.

    `advance` may omit only envs whose episode has ended. They take the first row's action, and the result is dropped.

    Args:
        envs: The vector env, which this batch closes.
        seed: The seed of the first reset, if that has none.
    """

    resets_during_advance = True

    def __init__(self, envs: VectorEnv, seed: int) -> None:
        env_count = envs.num_envs
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space
        self.step_limit = get_step_limit(envs)
        self.step_seconds = 1 / (envs.metadata.get("render_fps") or 30)
        self._envs = envs
        self._env_count = env_count
        self._all_rows = np.arange(env_count)
        self._mode = get_autoreset_mode(envs)
        self._initial_seed: int | None = seed
        self._copy_observations = conversion.make_observation_copier(self.observation_space, env_count)
        self._stack_observations = make_stack_fn(self.observation_space, "final observation")
        self._ended = np.zeros(env_count, bool)
        """The envs whose latest step ended an episode, and which have not been reset since."""
        self._has_start = np.zeros(env_count, bool)
        """The envs for which the latest step started an episode that `reset` has not returned."""
        self._start_obs: Tree = None
        self._start_info: Any = None
        self._latest_images: np.ndarray | None = None
        """The latest observations, if they serve as the frames of an env that does not render."""
        if envs.render_mode != "rgb_array" and _is_image(self.observation_space):
            self._latest_images = trees.allocate_tree(self.observation_space, env_count)

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None, options: dict[str, Any] | None) -> Start:
        seed = seeds[0] if seeds else None
        if seed is None and not options and 0 not in self._has_start[rows].tobytes():
            first_obs = trees.copy_rows(self._start_obs, rows)
            info = self._start_info
        else:
            first_obs, info = self.reset_envs(rows, self._initial_seed if seed is None else seed, dict(options or {}))
            self._initial_seed = None
        self._has_start[rows] = False
        self._ended[rows] = False
        if self._latest_images is not None:
            self._latest_images[rows] = first_obs
        return Start(first_obs, conversion.read_info_rows(info, rows, self._env_count))

    def reset_envs(self, rows: np.ndarray, seed: int | None, options: dict[str, Any]) -> tuple[Tree, Any]:
        """Call the env's `reset` for `rows`, and return their observations and the vector info."""
        if len(rows) < self._env_count:
            # With different options per env, a reset of all envs arrives as several calls, starting with row 0.
            if seed is not None and rows[0] == 0:
                self._envs.reset(seed=seed)
            seed = None
            reset_mask = np.zeros(self._env_count, bool)
            reset_mask[rows] = True
            options["reset_mask"] = reset_mask
        obs, info = reset_through_wrappers(self._envs, seed, options or None)
        return self._copy_observations(obs, rows), info

    def advance(self, rows: np.ndarray, actions: Tree) -> Step:
        if len(rows) == self._env_count:
            return self._step_envs(actions)
        action_rows = np.zeros(self._env_count, np.intp)
        action_rows[rows] = np.arange(len(rows))
        if self._mode is AutoresetMode.DISABLED and trees.any_true(self._ended):
            self.reset_envs(self._ended.nonzero()[0], None, {})  # Such an env must not be stepped.
        step = self._step_envs(trees.take_rows(actions, action_rows))
        info = infos.select_info_rows(step.info, rows)
        return Step(
            trees.copy_rows(step.obs, rows), step.reward[rows], step.terminated[rows], step.truncated[rows], info
        )

    def advance_or_reset(self, actions: Tree, ended: np.ndarray) -> Step | None:
        if self._mode is not AutoresetMode.NEXT_STEP or ended.tobytes() != self._ended.tobytes():
            return None
        step = self._step_envs(actions)
        self._has_start.fill(False)
        return step

    def _step_envs(self, actions: Tree) -> Step:
        obs, reward, terminated, truncated, info = self._envs.step(conversion.convert_actions(actions))
        step = Step(
            self._copy_observations(obs),
            np.array(reward, np.float64),
            np.array(terminated, bool),
            np.array(truncated, bool),
            {},
        )
        if not step.reward.shape == step.terminated.shape == step.truncated.shape == (self._env_count,):
            raise ValueError(
                f"The rewards and flags of a vector env must have shape ({self._env_count},), not "
                f"{step.reward.shape}, {step.terminated.shape} and {step.truncated.shape}."
            )
        previously_ended = self._ended
        self._ended = step.terminated | step.truncated
        self._start_obs = step.obs
        self._start_info = info
        if self._latest_images is not None:
            self._latest_images = step.obs
        if self._mode is AutoresetMode.SAME_STEP:
            self._has_start = self._ended.copy()
            if trees.any_true(self._ended):
                self._insert_final_results(step, info)
                return step
        elif conversion.get_final_entry(info, "final_obs") is not None:
            raise ValueError(
                f"The vector env returned info['final_obs'], but its autoreset mode is {self._mode.value}. Set "
                "metadata['autoreset_mode'] to AutoresetMode.SAME_STEP if it resets in the step that ends an episode."
            )
        elif self._mode is AutoresetMode.NEXT_STEP:
            self._has_start = previously_ended
        step.info = conversion.read_info_rows(info, self._all_rows, self._env_count)
        return step

    def _insert_final_results(self, step: Step, info: Any) -> None:
        """Replace the first observations and infos in a same-step result by those of the final steps."""
        ended_rows = self._ended.nonzero()[0]
        final_obs = conversion.get_final_entry(info, "final_obs")
        if final_obs is None:
            raise ValueError(
                "The vector env has same-step autoreset, but an episode ended without info['final_obs']. Return the "
                "final observations there, or correct metadata['autoreset_mode']."
            )
        if isinstance(final_obs, list) or (isinstance(final_obs, np.ndarray) and final_obs.dtype == object):
            final_rows = self._stack_observations([final_obs[row] for row in ended_rows.tolist()], ended_rows)
        else:  # ale-py returns one dense batch.
            final_rows = self._copy_observations(final_obs, ended_rows)
        self._start_obs = trees.copy_tree(step.obs)
        trees.put_rows(step.obs, ended_rows, final_rows)

        final_info = conversion.get_final_entry(info, "final_info")
        if final_info is None:
            step.info = conversion.read_info_rows(info, self._all_rows, self._env_count)
            return
        if isinstance(final_info, np.ndarray):  # one dict per env
            final_info = final_info.tolist()
        running_rows = (~self._ended).nonzero()[0]
        step.info = conversion.merge_info_rows(
            conversion.read_info_rows(info, running_rows, self._env_count),
            running_rows,
            conversion.read_info_rows(final_info, ended_rows, self._env_count),
            ended_rows,
        )

    def render(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        if self._envs.render_mode == "rgb_array":
            return list(render_frame(self._envs)[rows])  # type: ignore[arg-type]
        if self._latest_images is None:
            raise OptionError(f"{self._envs} returns no frames. Build it with render_mode='rgb_array'.")
        return [_convert_to_frame(obs) for obs in self._latest_images[rows]]

    def camera(self, row: int) -> Camera:
        rows = np.array([row])
        frame = None

        def capture_frame() -> np.ndarray | None:
            nonlocal frame
            # After a same-step reset the env would render the next episode, so the video repeats its previous frame.
            if frame is None or not (self._has_start[row] and self._envs.render_mode == "rgb_array"):
                frame = self.render(rows)[0]
            return frame

        return Camera(capture_frame)

    def call(self, row: int, name: str, arguments: CallArguments) -> Any:
        value = call_attribute(self._get_attribute, row, name, None)
        if arguments is not None and callable(value):
            raise TypeError(f"Cannot call {name!r} once per env, because {self._envs} has no Python envs.")
        return value

    def _get_attribute(self, row: int, name: str) -> Any:
        base_envs = self._envs.unwrapped
        if isinstance(base_envs, AsyncVectorEnv):
            if not base_envs.call("has_wrapper_attr", name)[row]:  # An exception would stop its workers.
                raise AttributeError(f"Env {row} of {base_envs} has no attribute {name!r}.")
            return base_envs.call("get_wrapper_attr", name)[row]
        return getattr(base_envs, name)

    def close(self) -> None:
        self._envs.close()


def _is_image(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and 2 <= len(space.shape) <= 4


def _convert_to_frame(obs: np.ndarray) -> np.ndarray:
    """Return an image observation, or the latest image of a stack, as RGB."""
    if obs.shape[-1] not in (1, 3) or obs.ndim == 2:
        obs = obs[..., None]
    if obs.ndim > 3:
        obs = obs.reshape(-1, *obs.shape[-3:])[-1]
    return np.ascontiguousarray(np.broadcast_to(obs, (*obs.shape[:2], 3)))
