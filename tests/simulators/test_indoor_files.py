"""Indoor with mesh files and start location files."""

import gc
import weakref

import numpy as np
import pytest
from support import skip_if_missing

import envfactory
from envfactory.core.errors import OptionError

pytestmark = skip_if_missing("mujoco", "trimesh", "scipy", "cv2")
trimesh = pytest.importorskip("trimesh")

from navigation_support import (  # noqa: E402
    BLUE,
    GREEN,
    RED,
    YELLOW,
    collect_attribute_after_resets,
    get_lit_channels,
    make_box,
    make_room_meshes,
    save_scene,
)


def make_envs(sensors=("global_pos",), options=(), **settings):
    options = {"seed": 0, "backend": "inline", **dict(options)}
    return envfactory.vectorized("Indoor_Explore", sensors=sensors, env_specific_kwargs=settings, **options)


def render_facing_x(scene, directory, size=(64, 64), **settings):
    """Return the RGB image, the depth image and the yaw at (4, 3), facing along x to within 5 degrees."""
    (directory / "starts.csv").write_text("4,3")
    sensors = {"rgb": {"size": size}, "depth": {"size": size}, "global_pos": None}
    with make_envs(sensors, scenes=scene, start_locations_file=directory / "starts.csv", **settings) as envs:
        obs = envs.reset()[0]
        while abs(obs["global_pos"][0, 3]) > np.radians(5.01):
            obs = envs.step(np.array([1]))[0]
    return obs["rgb"][0], obs["depth"][0, ..., 0], obs["global_pos"][0, 3]


def assert_four_colours(rgb):
    corners = [rgb[row, column] for row in (22, 42) for column in (16, 48)]
    assert list(map(get_lit_channels, corners)) == list(map(get_lit_channels, [RED, GREEN, BLUE, YELLOW]))


@pytest.mark.parametrize("name", ["room.glb", "Allensville/mesh_z_up.obj", "my {flat} é/a, b.gltf"])
def test_each_material_keeps_its_texture_and_orientation(tmp_path, name):
    meshes = make_room_meshes()
    for index, mesh in enumerate(meshes):
        mesh.visual.material.name = f"material{index}"
    path = save_scene(tmp_path / name, meshes)
    rgb, *_ = render_facing_x(path.parent, tmp_path)
    assert_four_colours(rgb)
    assert np.ptp(rgb[-1, 32]) < 3 < rgb[-1, 32, 0]  # The floor is grey.


def test_depth_is_metres_along_view_axis_and_fov_is_90_degrees(tmp_path):
    _, depth, yaw = render_facing_x(save_scene(tmp_path / "room.glb", make_room_meshes()), tmp_path, size=(64, 80))
    leftward = (39.5 - np.arange(80)) / 40
    np.testing.assert_allclose(depth[32], 2 / (np.cos(yaw) - leftward * np.sin(yaw)), rtol=1e-3)
    assert depth[-1, 40] == pytest.approx(1.25 * 40 / 31.5, rel=1e-3)
    assert depth[0, 40] == 10  # There is no ceiling.


@pytest.mark.parametrize("suffix", ["ply", "glb", "obj"])
def test_vertex_colours_are_rendered(tmp_path, suffix):
    boxes = [make_box((0, 0, -0.1), (6, 6, 0)), make_box((6, 3, 0), (6.1, 6, 3)), make_box((6, 0, 0), (6.1, 3, 3))]
    for box, colour in zip(boxes, [BLUE, RED, GREEN], strict=True):
        box.visual.vertex_colors = colour
    path = tmp_path / f"scan.{suffix}"
    trimesh.util.concatenate(boxes).export(path)
    rgb, *_ = render_facing_x(path, tmp_path)
    assert [get_lit_channels(rgb[-1, 32]), get_lit_channels(rgb[32, 16]), get_lit_channels(rgb[32, 48])] == list(
        map(get_lit_channels, [BLUE, RED, GREEN])
    )


def test_mesh_with_y_up_requires_up_axis(tmp_path):
    rotation = trimesh.transformations.rotation_matrix(-np.pi / 2, [1, 0, 0])
    path = save_scene(tmp_path / "lying.glb", [mesh.apply_transform(rotation) for mesh in make_room_meshes()])
    with pytest.raises(OptionError, match=r"lying\.glb appears to have y up.*up_axis"):
        make_envs(scenes=path)
    assert_four_colours(render_facing_x(path, tmp_path, up_axis="y")[0])


@pytest.mark.parametrize(("pattern", "is_corrupt"), [("*.png", False), ("*.png", True), ("*.mtl", False)])
def test_unreadable_texture_raises_only_with_rgb_sensor(tmp_path, caplog, pattern, is_corrupt):
    path = save_scene(tmp_path / "room.obj", make_room_meshes())
    file = next(tmp_path.glob(pattern))
    file.unlink()
    if is_corrupt:
        file.write_text("not a picture")
    with pytest.raises(OptionError, match=file.name):
        make_envs(None, scenes=path)
    make_envs(["depth"], scenes=path).close()
    assert file.name in caplog.text


@pytest.mark.parametrize(("is_generated", "reset_count"), [(True, 30), (False, 9)])
def test_previous_scenes_are_freed(tmp_path, is_generated, reset_count):
    scenes = 100 if is_generated else [save_scene(tmp_path / f"{name}.glb", make_room_meshes()) for name in "abc"]
    with make_envs(scenes=scenes, swap_building_k_episodes=1) as envs:
        meshes = []
        gc.disable()  # In a large program, automatic full collections are almost as rare.
        try:
            for _ in range(reset_count):
                envs.reset()
                meshes.append(weakref.ref(envs.get_attr("_meshes")[0][0]))
            assert not any(mesh() for mesh in meshes[: reset_count // 3])
        finally:
            gc.enable()


def test_starts_use_every_storey_but_not_roof_or_table(tmp_path):
    slabs = [make_box((0, 0, z - 0.2), (6, 6, z)) for z in (1, 4, 7)]
    path = save_scene(tmp_path / "house.glb", [*slabs, make_box((0, 0, 1), (3, 3, 1.8))])
    (tmp_path / "upstairs.csv").write_text("1,1,4.1\n1,2\n5,5,4")
    for starts, heights in ((None, {1, 4}), (tmp_path / "upstairs.csv", {4})):
        with make_envs(scenes=path, start_locations_file=starts) as envs:
            assert {envs.reset()[0]["global_pos"][0, 2] for _ in range(20)} == heights


def test_validation_scene_in_training_directory_is_held_out(tmp_path):
    for name in "abc":
        save_scene(tmp_path / "all" / f"{name}.glb", make_room_meshes())
    (tmp_path / "link.glb").symlink_to(tmp_path / "all/b.glb")
    settings = {"scenes": tmp_path / "all", "swap_building_k_episodes": 1}
    options = {"num_envs": 2, "num_val_processes": 1}
    with make_envs(options=options, val_scenes=[tmp_path / "link.glb"], **settings) as envs:
        assert set(collect_attribute_after_resets(envs, "scene", 4)) == {("a", "link"), ("c", "link")}
    with pytest.raises(OptionError, match="val_scenes"):
        make_envs(options=options, **settings)


INVALID_SCENE_WRITERS = {
    "does not exist": lambda path: None,
    "is empty": lambda path: path.touch(),
    "cannot be read": lambda path: path.write_bytes(save_scene(path, make_room_meshes()).read_bytes()[:900]),
    "has no floor": lambda path: save_scene(path, make_room_meshes()[1:]),
    "has no floor:": lambda path: save_scene(path, make_room_meshes(1, 1)),
    "Scale it to metres": lambda path: save_scene(path, [mesh.apply_scale(1000) for mesh in make_room_meshes()]),
    "has no triangles": lambda path: save_scene(path, [trimesh.PointCloud(np.eye(3))]),
    "has no scene": lambda path: path.mkdir(),
}


@pytest.mark.parametrize("message", INVALID_SCENE_WRITERS)
def test_invalid_scene_raises_before_first_reset(tmp_path, message):
    INVALID_SCENE_WRITERS[message](tmp_path / "bad.glb")
    with pytest.raises(OptionError, match=rf"bad\.glb.* {message}"):
        make_envs(scenes=[save_scene(tmp_path / "good.glb", make_room_meshes()), tmp_path / "bad.glb"])


def test_scene_too_small_for_goal_raises(tmp_path):
    settings = {"scenes": save_scene(tmp_path / "small.glb", make_room_meshes(2, 2)), "goal_distance": (5, 6)}
    with pytest.raises(OptionError, match=r"small\.glb has no space for a goal"):
        envfactory.vectorized("Indoor_PointNav", env_specific_kwargs=settings)


def collect_start_positions(directory, content):
    (directory / "starts.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with make_envs(
        scenes=save_scene(directory / "room.glb", make_room_meshes()), start_locations_file=directory / "starts.csv"
    ) as envs:
        return {tuple(envs.reset()[0]["global_pos"][0, :2].tolist()) for _ in range(12)}


@pytest.mark.parametrize(
    "content",
    [
        "1.5,2\n4,3.25\n",
        "\ufeff1.5,2,0\r\n\r\n4,3.25,0",
        "Starts, 2nd try\n\nx,y\n1.5, 2\n,\n4, 3.25\n",
        "Départs\nX (m);Y (m);\n1,5;2;\n4;3,25;\n".encode("cp1252"),
        "x\ty\r1.5\t2\r4\t3.25\r",
        "Ground floor,2026\n1.5,2\n4,3.25",
        "1.5  2\n4 3.25",
        'name,y,x\nhall,2,1.5\n"bed, left",3.25,4',
        ",x,y\n0,1.5,2\n1,4,3.25",
        '"1,5","2"\n"4","3,25"',
        "# x, y\n1.5,2\n# the kitchen\n4,3.25",
    ],
)
def test_start_file_formats_are_parsed(tmp_path, content):
    assert collect_start_positions(tmp_path, content) == {(1.5, 2), (4, 3.25)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n\n1,1\n7,1", r"line 4: \(7.0, 1.0\) is off the floor of .*room\.glb"),
        ("1,1,3", "line 1: .* is off the floor"),
        ("1,1\n-0.2,1", "line 2: .* is off the floor"),
        ("1,1\n2,nan", "line 2: expected"),
        ("1,1\n2", "line 2: expected"),
        ("1,1,0\n,2,1", "line 2: expected"),
        ("#REF!,2\n1,1", "line 1: expected"),
        ("about 1,2\n1,1", "line 1: expected"),
        ("l.5,2\n1,1", "line 1: expected"),
        ("1,1,0,90", "line 1: expected"),
        ("x,y\n", "has no starts"),
        ("", "is empty"),
        ("1,1".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_invalid_start_error_names_line(tmp_path, content, message):
    with pytest.raises(OptionError, match=rf"starts\.csv.*{message}"):
        collect_start_positions(tmp_path, content)


def test_start_file_per_scene(tmp_path):
    scenes = [save_scene(tmp_path / f"{name}.glb", make_room_meshes()) for name in ("hall", "loft")]
    (tmp_path / "hall.csv").write_text("1,2")
    with make_envs(
        options={"num_envs": 2}, scenes=scenes, start_locations_file={"hall": tmp_path / "hall.csv"}
    ) as envs:
        hall, loft = envs.reset()[0]["global_pos"][:, :2].tolist()
    assert hall == [1, 2] != loft
    with pytest.raises(OptionError, match="Did you mean hall"):
        make_envs(scenes=scenes, start_locations_file={"hal": tmp_path / "hall.csv"})
