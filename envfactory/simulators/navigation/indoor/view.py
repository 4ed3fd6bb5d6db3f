"""Renders the agent's view of a scene, through a MuJoCo model that is never simulated."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
import trimesh
from PIL import Image

from envfactory.core.clips import iterate_capture_indices
from envfactory.simulators.mujoco.camera import Renderer
from envfactory.simulators.navigation.drawing import MAX_DEPTH, VIEW_SIZE, Point, Pose, TopDownMap
from envfactory.simulators.navigation.env import CAMERA_HEIGHT
from envfactory.simulators.navigation.indoor.buildings import Scene

CUBE_SIDE = 0.3
MAX_TEXTURE_SIDE = 4096

_WORLD_XML = f"""
<mujoco>
  <statistic extent="1"/>
  <visual>
    <map znear="0.02" zfar="100"/>
    <quality numslices="4" numstacks="2" numquads="1"/>
    <headlight ambient=".66 .66 .66" diffuse=".14 .14 .14" specular="0 0 0"/>
  </visual>
  <default>
    <geom contype="0" conaffinity="0" mass="0"/>
    <light type="directional" castshadow="false" specular="0 0 0"/>
  </default>
  <worldbody>
    <light dir=".3 .5 -1" diffuse=".3 .3 .3"/>
    <light dir="-.6 -.2 1" diffuse=".2 .2 .2"/>
    <body mocap="true"><camera pos="0 0 {CAMERA_HEIGHT}" xyaxes="0 -1 0 0 0 1"/></body>
    <body name="cube" mocap="true"/>
  </worldbody>
</mujoco>
"""


class SceneRenderer:
    """Renders one scene with a horizontal field of view of 90 degrees."""

    def __init__(self, meshes: list[trimesh.Trimesh], has_cube: bool) -> None:
        spec = mujoco.MjSpec.from_string(_WORLD_XML)
        for index, mesh in enumerate(meshes):
            _add_mesh(spec, str(index), mesh)
        if has_cube:
            half_side = CUBE_SIDE / 2
            spec.body("cube").add_geom(
                type=mujoco.mjtGeom.mjGEOM_BOX, size=[half_side] * 3, pos=[0, 0, half_side], rgba=[1, 0, 0, 1]
            )
        self._model = spec.compile()
        self._data = mujoco.MjData(self._model)
        self._renderers: dict[tuple[int, int], Renderer] = {}

    def render(
        self, pose: Pose, cube_position: Point | None, size: tuple[int, int], rgb: bool, depth: bool
    ) -> dict[str, Any]:
        """Render the images that `rgb` and `depth` select in one pass, and return them by sensor name."""
        model = self._model
        data = self._data
        if size not in self._renderers:
            self._renderers[size] = Renderer(model, size, 0, fast=True)
        data.mocap_pos = (pose[:3], (*(cube_position or (0, 0)), pose.z))
        data.mocap_quat[0] = (math.cos(pose.yaw / 2), 0, 0, math.sin(pose.yaw / 2))
        model.cam_fovy = math.degrees(2 * math.atan(size[0] / size[1]))
        mujoco.mj_kinematics(model, data)
        mujoco.mj_camlight(model, data)
        rgb_image, depth_image = self._renderers[size].render(data, rgb, depth)
        return {"rgb": rgb_image, "depth": np.minimum(depth_image, MAX_DEPTH, dtype=np.float32) if depth else None}

    def close(self) -> None:
        while self._renderers:
            _, renderer = self._renderers.popitem()
            renderer.close()


def _add_mesh(spec: mujoco.MjSpec, name: str, mesh: trimesh.Trimesh) -> None:
    image, uv, tint = _extract_texture(mesh)
    texture = spec.add_texture(
        name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=image.width, height=image.height, nchannel=3
    )
    texture.data = np.asarray(image).tobytes()
    material = spec.add_material(name=name, rgba=[*tint, 1], specular=0)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    # MuJoCo rejects a mesh with fewer than four vertices or almost no area, so each mesh gets an extra triangle below
    # the scene, beyond the camera's far plane.
    extra_triangle = np.eye(3) + mesh.bounds[0] - (0, 0, 150)
    triangles = np.concatenate([mesh.triangles, [extra_triangle]])
    normals = np.concatenate([mesh.face_normals, [[0, 0, -1]]])
    spec.add_mesh(
        name=name,
        uservert=triangles.ravel(),
        userface=np.arange(3 * len(triangles)),
        usernormal=normals.repeat(3, 0).ravel(),
        usertexcoord=np.append(uv * (1, -1) + (0, 1), np.zeros(6)),
        inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL,
    )
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=name, material=name)


def _extract_texture(mesh: trimesh.Trimesh) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """Return a texture, the texture coordinates of each face's vertices, and an RGB factor for the texture."""
    visual = mesh.visual
    if visual.kind != "texture":
        face_colours = visual.face_colors[:, :3] if visual.defined else np.full((len(mesh.faces), 3), 200)
        return *_make_palette_texture(face_colours), np.ones(3)
    image, tint = _read_material(visual.material)
    if image and visual.uv is not None:
        image = image.convert("RGB")
        image.thumbnail((MAX_TEXTURE_SIDE, MAX_TEXTURE_SIDE))
        return image, visual.uv[mesh.faces], tint
    vertex_colours = visual.vertex_attributes.get("color")
    if vertex_colours is None:
        face_colours = np.full((len(mesh.faces), 3), 255)
    else:
        face_colours = trimesh.visual.color.to_rgba(vertex_colours)[mesh.faces, :3].mean(1)
    return *_make_palette_texture(face_colours), tint


def _read_material(material: Any) -> tuple[Any, np.ndarray]:
    """Return a material's texture image, which may be None, and its RGB factor."""
    if isinstance(material, trimesh.visual.material.PBRMaterial):
        factor = material.baseColorFactor
        return material.baseColorTexture, np.ones(3) if factor is None else factor[:3] / 255
    return material.image, np.ones(3) if material.image else material.main_color[:3] / 255


def _make_palette_texture(face_colours: np.ndarray) -> tuple[Image.Image, np.ndarray]:
    """Return a texture with one pixel per face, and its coordinates. MuJoCo has no face or vertex colours."""
    side = math.ceil(math.sqrt(len(face_colours)))
    rows, columns = np.divmod(np.arange(len(face_colours)), side)
    uv = np.stack([columns + 0.5, side - rows - 0.5], 1) / side
    image = Image.fromarray(np.resize(face_colours.astype(np.uint8), (side, side, 3)))
    return image, uv[:, None].repeat(3, 1)


@dataclass
class EpisodeRenderer:
    """Renders a recorded episode in the video worker. Each capture is the length of `path` at that frame."""

    scene: Scene
    top_down_map: TopDownMap
    path: list[Pose]
    goal: Point | None
    has_cube: bool

    def __call__(self, captures: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        with contextlib.closing(SceneRenderer(self.scene.load_meshes(), self.has_cube)) as renderer:
            for index in iterate_capture_indices(len(captures)):
                path = self.path[: captures[index]]
                view = renderer.render(path[-1], self.goal, VIEW_SIZE, rgb=True, depth=False)["rgb"]
                yield index, self.top_down_map.compose_frame(view, path, self.goal)
