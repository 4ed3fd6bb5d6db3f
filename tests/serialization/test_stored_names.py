"""Checkpoints hold envfactory's own names as constants. A failure here means that `RENAMED` lacks an entry."""

import pytest
from support import skip_if_missing

from envfactory import vectorized
from envfactory.serialization import stored_names
from envfactory.serialization.object_graph import ObjectGraph

STORED_GLOBALS = {
    "core.states.parts": "with_closure",
    "core.states.pickled": "_blank _set_attributes _with_cells _new_cell _fill_cell _view _local_class _StoredModule",
    "core.trees": "leaves map_leaves",
    "transforms": "BatchTransform _unchanged _flat_rows _resize _center_crop _max_pool _compose _split",
    "core.beneath_wrappers": "BeneathWrappers",
}
INDOOR_ATTRIBUTES = {"SceneSchedule": "_episodes _episodes_each _order"}
STORED_ATTRIBUTES = {
    "Gym_Hopper-v5": {
        "BeneathWrappers": "_frames _frames_per_step _in_use _outer_steps _repeat _resetting _score _step_limit",
        "MujocoSensors": "free_view",
    },
    "dm_cheetah.run": {
        "ControlEnv": "_data _first_data _model _scenario _settings _step_limit _substeps dt elapsed_steps"
    },
    "Gym_ALE/Breakout-v5": {
        "AtariGame": "_actions _fires _lives _max_steps _screens _settings _steps continue_game life_lost unpaid_score"
    },
    "Indoor_PointNav": {"PointNav": "_first_action _schedule collisions goal scene", **INDOOR_ATTRIBUTES},
    "Indoor_FindObject": {"FindObject": "_first_action _schedule collisions goal scene", **INDOOR_ATTRIBUTES},
    "Indoor_Explore": {"Explore": "_first_action _schedule collisions scene", **INDOOR_ATTRIBUTES},
}


class RenamedClass:
    pass


def test_stored_paths_lead_to_objects_that_are_stored_under_them():
    for module_name, names in STORED_GLOBALS.items():
        for name in names.split():
            path = f"envfactory.{module_name}:{name}"
            assert stored_names.get_stored_path(stored_names.load_global(path)) == path


def get_stored_attributes(env):
    owners = ObjectGraph(env).attribute_owners.values()
    return {stored_names.get_stored_name(type(owner.instance)): set(owner.get_attributes()) for owner in owners}


@skip_if_missing("mujoco", "dm_control", "ale_py", "cv2", "trimesh")
@pytest.mark.parametrize("env_id", STORED_ATTRIBUTES)
def test_attributes_keep_their_stored_names(env_id):
    with vectorized(env_id, seed=0, wrappers=[lambda env, rank: env], backend="inline") as envs:
        envs.reset()
        envs.step(envs.action_space.sample())
        (actual,) = envs.apply(get_stored_attributes)
    for class_name, names in STORED_ATTRIBUTES[env_id].items():
        assert set(names.split()) <= actual[class_name]


@pytest.mark.parametrize(
    "entries",
    [
        {"envfactory.old:OldClass": f"{__name__}:RenamedClass"},
        {"envfactory.old": __name__, "envfactory.old:OldClass": "RenamedClass"},
    ],
)
def test_table_entries_map_module_class_and_attribute_in_both_directions(entries, monkeypatch):
    monkeypatch.setattr(stored_names, "RENAMED", entries | {"envfactory.old:OldClass.old_name": "new_name"})
    subclass = type("Subclass", (RenamedClass,), {})
    assert stored_names.load_global("envfactory.old:OldClass") is RenamedClass
    assert stored_names.get_stored_path(RenamedClass) == "envfactory.old:OldClass"
    assert stored_names.get_stored_attribute_names(subclass) == {"new_name": "old_name"}
