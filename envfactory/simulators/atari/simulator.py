"""`Atari_`: envpool's games with DeepMind's preprocessing."""

import re
from collections.abc import Sequence
from typing import Any

from envfactory.config.options import Options
from envfactory.core.batch import Batch
from envfactory.core.traits import Traits
from envfactory.simulator import Simulator
from envfactory.simulators.atari import rules as atari_rules
from envfactory.simulators.atari.pool import SingleFrameAtariPool
from envfactory.simulators.envpool.private import envpool, get_default_settings, get_registration
from envfactory.simulators.envpool.simulator import PoolSimulator

STICKY_ACTION_PROBABILITY = 0.25


class Atari(PoolSimulator):
    """The simulator for `Atari_` IDs."""

    @classmethod
    def create_for_task(cls, scenario: str, options: Options) -> Simulator:
        simulator = cls(scenario, options)
        rom = get_default_settings(f"{simulator.scenario}-v5")["task"]
        return simulator.select_atari_simulator(rom, simulator.get_default_settings())

    def __init__(self, scenario: str, options: Options) -> None:
        id_match = re.fullmatch(r"(?i)(ALE/)?(.*?)(-v5|NoFrameskip-v4)?", scenario)
        assert id_match is not None
        self.namespace = "ALE/" if id_match[1] else ""  # The ALE/ prefix selects sticky actions.
        atari_rules.reject_stack_num(options.env_specific_kwargs)
        super().__init__(id_match[2], options)
        atari_rules.check_settings(self.kwargs)

    @classmethod
    def scenarios(cls) -> list[str]:
        return [
            task.removesuffix("-v5") for task in envpool.list_all_envs() if get_registration(task).family == "atari"
        ]

    def get_default_settings(self) -> dict[str, Any]:
        return atari_rules.DEFAULTS | (
            {"repeat_action_probability": STICKY_ACTION_PROBABILITY} if self.namespace else {}
        )

    def clips_rewards(self, rank: int) -> bool:
        return atari_rules.is_enabled(self, "reward_clip", rank)

    def make_batch(self, ranks: range, seeds: Sequence[int], threads: int) -> Batch:
        config = {key: value for key, value in self.kwargs.items() if value is not None}
        # envfactory stacks frames and clips rewards itself, since both follow preprocessing and action repeat.
        config |= {
            "stack_num": 1,
            "reward_clip": False,
            "episodic_life": atari_rules.is_enabled(self, "episodic_life", ranks[0]),
        }
        return SingleFrameAtariPool(f"{self.scenario}-v5", config, seeds, threads, self.options.step_limit)

    def traits(self) -> Traits:
        plain_id = f"Gym_{self.scenario}NoFrameskip-v4"
        sticky_id = f"Gym_ALE/{self.scenario}-v5"
        return Traits(
            has_own_threads=True,
            has_python_envs=False,
            has_per_env_seed=False,
            has_fields=False,
            supports_reset_options=False,
            steps_in_background=True,
            route="batched, on envpool",
            per_env_id=sticky_id if self.namespace else f"{plain_id} (or, with sticky actions, {sticky_id})",
            mixes_splits=False,
            sensor_names=("rgb", "ram"),
            frame_stack=4,
            memory_per_env=1_000_000,
        )
