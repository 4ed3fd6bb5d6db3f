"""Updates the constants that MuJoCo derives from a model's fields."""

import mujoco


def update_model_constants(model: mujoco.MjModel) -> None:
    """Run `mj_setConst`, which also fits the collision bounds to sizes and positions, as `Physics.set_const` does."""
    mujoco.mj_setConst(model, mujoco.MjData(model))  # It overwrites the `MjData`, so the env's own cannot be used.
