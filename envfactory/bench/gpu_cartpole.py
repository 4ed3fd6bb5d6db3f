"""dm_control's cartpole with the cheaper solver options of MuJoCo Playground, written as a user would write it."""

from typing import Any

from envfactory.tasks.mujoco_task import MujocoTask

_VALUE_AT_MARGIN = 0.1


class PlaygroundCartpole(MujocoTask):
    """The task `dm_cartpole.balance`, with Euler integration and one solver iteration instead of RK4 and 100."""

    def __init__(self, model: Any, *args: Any) -> None:
        import mujoco

        model.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
        model.opt.iterations = 1
        model.opt.ls_iterations = 4
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP
        model.opt.enableflags = 0
        super().__init__(model, *args)

    def reset_state(self, data: Any, rng: Any) -> None:
        data.qpos[:, :1] = rng.uniform(-0.1, 0.1, 1)
        data.qpos[:, 1:] = rng.uniform(-0.034, 0.034, 1)
        data.qvel[:] = rng.normal(0.0, 0.01, 2)

    def compute_observation(self, data: Any) -> Any:
        angle = data.qpos[:, 1:]
        return self.xp.concat([data.qpos[:, :1], self.xp.cos(angle), self.xp.sin(angle), data.qvel], axis=1)

    def compute_reward(self, data: Any, action: Any) -> Any:
        upright = (1 + self.xp.cos(data.qpos[:, 1])) / 2
        centered = (1 + _VALUE_AT_MARGIN ** ((data.qpos[:, 0] / 2) ** 2)) / 2
        small_velocity = (1 + _VALUE_AT_MARGIN ** ((data.qvel[:, 1] / 5) ** 2)) / 2
        small_control = 1 - self.xp.clip(action[:, 0] ** 2, max=1.0) / 5
        return upright * centered * small_velocity * small_control
