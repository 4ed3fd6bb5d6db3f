"""Every use of private names of habitat-lab and habitat-sim 0.3.3."""

from typing import Any


def move_agents_to_start(sim: Any) -> None:
    """Reset the agents' poses as `HabitatSim.reset` does, without rendering."""
    sim._update_agents_state()


def get_camera(sim: Any, uuid: str) -> Any:
    """Return one camera, which can be rendered independently of the others."""
    return sim._sensors[uuid]
