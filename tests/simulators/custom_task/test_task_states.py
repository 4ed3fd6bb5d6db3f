"""Saved states and checkpoints of a user's task."""

import numpy as np
import pytest
from custom_tasks import HOPPER_XML, Hop, make_task_class
from support import assert_trees_equal, collect_rollout, continue_rollout

from envfactory import randomization, vectorized

pytest.importorskip("mujoco")

RANDOMIZE = {
    "model.body_mass": randomization.scale_uniform(0.5, 2),
    "model.geom_size": randomization.scale_uniform(0.8, 1.2),
    "data.qvel": randomization.apply_every(4, randomization.add_normal(0.5)),
    "max_angle": randomization.sample_uniform(0.2, 0.6),
}


@pytest.mark.parametrize("options", [{}, {"randomize": RANDOMIZE}], ids=["plain", "randomized"])
def test_checkpoint_continues_exactly_on_another_backend(options):
    with vectorized(Hop, 0, 4, **options) as envs:
        collect_rollout(envs, 12)
        checkpoint = envs.checkpoint()
        envs.action_space.seed(1)
        expected = continue_rollout(envs, 20)
    with vectorized(Hop, 0, 4, backend="process", num_workers=2, **options) as envs:
        envs.restore(checkpoint)
        envs.action_space.seed(1)
        assert_trees_equal(continue_rollout(envs, 20), expected)


@pytest.mark.parametrize("source_id", [0, 1])
def test_state_carries_model_fields_and_settings_to_other_envs(source_id):
    with vectorized(Hop, 0, 3) as envs:
        envs.set_attr("model.body_mass", 2 * envs.get_attr("model.body_mass")[0], env_ids=[1])
        envs.set_attr("max_angle", 0.2, env_ids=[1])
        collect_rollout(envs, 2)
        envs.set_state(envs.get_state([source_id])[0], [1 - source_id, 2])
        assert set(envs.get_attr("max_angle")) == {(0.45, 0.2)[source_id]}
        for _ in range(15):
            obs, rewards, *_ = envs.step(np.full((3, 2), 0.3))
            for values in (obs["state"], obs["forces"], rewards):
                assert (values == values[0]).all()


@pytest.mark.parametrize(
    ("task_class", "message"),
    [
        (make_task_class(xml_string=HOPPER_XML.replace('gear="20"', 'gear="21"')), "model checksum"),
        (make_task_class(max_angle=0.5), "setting max_angle is 0.45, but this env's is 0.5"),
        (make_task_class(frame_skip=2), "setting frame_skip"),
        (Hop, "env_id is Variant"),
    ],
)
def test_another_model_setting_or_class_is_rejected(task_class, message):
    with vectorized(make_task_class(), 0, 2) as envs:
        envs.reset()
        checkpoint = envs.checkpoint()
        states = envs.get_state()
    with vectorized(task_class, 0, 2) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=message):
            envs.restore(checkpoint)
        with pytest.raises(ValueError, match=message):
            envs.set_state(states)
        continue_rollout(envs, 1)
