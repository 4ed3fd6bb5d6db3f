"""The shapes of all worlds and their bounding volume hierarchy, in the form that MuJoCo Warp's ray tracer takes."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import mujoco
import numpy as np

from envfactory.core.errors import OptionError
from envfactory.tasks.warp import render_kernels as kernels
from envfactory.tasks.warp.render_fields import COLOR_FIELDS, MODEL_FIELDS, SHADING_FIELDS, repeat_field
from envfactory.tasks.warp.render_sky import Skybox
from envfactory.tasks.warp.render_tendons import list_tendon_segments, write_tendon_shapes
from envfactory.tasks.warp.runtime import import_warp

wp, mujoco_warp = import_warp()

_THREADS_PER_BLOCK = 64
_ASSET_FIELDS = {
    **dict.fromkeys(("mesh_faceadr", "mesh_normaladr", "flex_vertadr", "flex_vertnum", "flex_dim", "flex_elem"), int),
    **dict.fromkeys(("flex_elemadr", "flex_elemdataadr", "flex_elemnum", "flex_shell", "flex_shelldataadr"), int),
    "mesh_normal": wp.vec3,
    "flex_edge": wp.vec2i,
    "flex_radius": float,
}


class Assets(NamedTuple):
    """What scenes of one model may share, unless it has flexes, whose meshes belong to particular worlds."""

    context: Any
    """A render context without cameras, which holds the textures, meshes, height fields and flexes."""
    skybox: Skybox


def load_assets(model: mujoco.MjModel, world_count: int) -> Assets:
    """Return the assets of `model`, on the current device."""
    if model.nskin:
        raise OptionError("MuJoCo Warp cannot draw skins. Remove the model's <skin>, or use 'renderer': 'opengl'.")
    context = mujoco_warp.create_render_context(
        model,
        world_count if model.nflex else 1,
        cam_active=[],
        enabled_geom_groups=np.unique(model.geom_group).tolist(),
        background_color=(0.0, 0.0, 0.0, 0.0),
        shadow_light_fraction=0.0,
        deterministic=True,
    )
    return Assets(context, Skybox(model))


class Scene:
    """Presents sites and tendons as geoms, since the ray tracer draws only geoms and flexes.

    Args:
        model: The structure of the model, and the values of the fields that `model_fields` lacks.
        model_fields: Arrays of `MODEL_FIELDS`, each with one row or with one per world.
        data: Has `nworld` and the arrays of `DATA_FIELDS`. The hierarchy is built for its current poses.
        assets: The result of `load_assets`.

    Attributes:
        context: A render context with the assets and the hierarchy.
        shapes: The shapes of each world.
        geom_ids: The geom's ID for each shape, or -1 for a site or a tendon.
        may_be_translucent: Whether a shape may ever be translucent.
    """

    def __init__(self, model: mujoco.MjModel, model_fields: Mapping[str, Any], data: Any, assets: Assets) -> None:
        self.skybox = assets.skybox
        self._data = data
        self.world_count = data.nworld
        self.per_world_fields = {name for name, array in model_fields.items() if len(array) == data.nworld}
        self.fields = {
            name: model_fields[name] if name in model_fields else repeat_field(getattr(model, name), dtype, 1)
            for name, dtype in MODEL_FIELDS.items()
        }
        geom_ids = self._list_objects(model, "geom")
        site_ids = self._list_objects(model, "site")
        segments = list_tendon_segments(model, self._list_objects(model, "tendon"))
        types = [*model.geom_type[geom_ids], *model.site_type[site_ids]]
        types += [mujoco.mjtGeom.mjGEOM_CAPSULE] * len(segments)
        types = [*map(int, types)] or [int(mujoco.mjtGeom.mjGEOM_SPHERE)]  # A hierarchy needs a shape.
        self.shapes = _allocate_shapes(self.world_count, len(types))
        self.geom_ids = wp.array(geom_ids + [-1] * (len(types) - len(geom_ids)), dtype=int)
        self._launches: list[tuple[Any, int, list[Any]]] = []
        self._add_objects("geom", geom_ids, 0)
        self._add_objects("site", site_ids, len(geom_ids))
        self._add_tendon_segments(model, segments, len(geom_ids) + len(site_ids))

        self._model_fields = {
            **{name: self.fields[name] for name in (*SHADING_FIELDS, "mat_rgba")},
            **{name: wp.array(getattr(model, name), dtype=dtype) for name, dtype in _ASSET_FIELDS.items()},
            **{name: getattr(model, name) for name in ("nlight", "nflex", "nflexelem")},
            "opt": SimpleNamespace(deterministic=mujoco_warp.DeterminismType.ATOMICS),
            "block_dim": SimpleNamespace(render=_THREADS_PER_BLOCK),
            "geom_type": wp.array(types, dtype=int),
            "geom_dataid": self.shapes.dataid,
            "geom_matid": self.shapes.matid,
            "geom_size": self.shapes.size,
        }
        self._refit_model = self.make_model()
        self._refit_data = self.make_data()
        self.context = copy.copy(assets.context)
        self.context.light_attenuation_is_default &= "light_attenuation" not in self.per_world_fields
        self._build_hierarchy(types)
        has_translucent = bool(self.shapes.has_translucent.numpy()[0])
        self.may_be_translucent = has_translucent or not self.per_world_fields.isdisjoint(COLOR_FIELDS)

    def _list_objects(self, model: mujoco.MjModel, object_type: str) -> list[int]:
        """Return the IDs of the geoms, sites or tendons that may be visible in any world."""
        groups = getattr(model, f"{object_type}_group")
        if f"{object_type}_group" in self.per_world_fields:
            return list(range(len(groups)))
        return np.flatnonzero(groups <= kernels.MAX_VISIBLE_GROUP).tolist()

    def _make_appearance(self, object_type: str) -> Any:
        appearance = kernels.Appearance()
        for name in ("group", "matid", "rgba"):
            setattr(appearance, name, self.fields[f"{object_type}_{name}"])
        appearance.mat_rgba = self.fields["mat_rgba"]
        return appearance

    def _add_objects(self, object_type: str, object_ids: list[int], first_shape: int) -> None:
        if object_ids:
            arguments = [wp.array(object_ids, dtype=int), first_shape, self._make_appearance(object_type)]
            arguments += [getattr(self._data, f"{object_type}_{name}") for name in ("xpos", "xquat")]
            arguments += [self.fields[f"{object_type}_{name}"] for name in ("size", "dataid")]
            self._launches.append((kernels.write_object_shapes, len(object_ids), [*arguments, self.shapes]))

    def _add_tendon_segments(self, model: mujoco.MjModel, segments: list[Any], first_shape: int) -> None:
        if segments:
            arguments = [wp.array(segments, dtype=wp.vec4i), first_shape, self._make_appearance("tendon")]
            arguments.append(wp.normalize(wp.vec3(*-model.opt.gravity)))
            arguments += [self.fields[name] for name in ("tendon_width", "tendon_range", "tendon_lengthspring")]
            arguments += [getattr(self._data, name) for name in ("ten_wrapadr", "ten_wrapnum", "wrap_obj", "wrap_xpos")]
            self._launches.append((write_tendon_shapes, len(segments), [*arguments, self.shapes]))

    def _build_hierarchy(self, types: list[int]) -> None:
        context = self.context
        volume_count = len(types) + context.bvh_nflexgeom
        flex_types = [int(mujoco.mjtGeom.mjGEOM_FLEX)] if context.bvh_nflexgeom else []
        context.geom_ray_types = tuple(sorted({*types, *flex_types}))
        context.bvh_ngeom = len(types)
        context.enabled_geom_ids = wp.array(np.arange(len(types)), dtype=int)
        context.lower = wp.zeros(self.world_count * volume_count, dtype=wp.vec3)
        context.upper = wp.zeros_like(context.lower)
        context.group = wp.array(np.arange(self.world_count).repeat(volume_count), dtype=int)
        context.group_root = wp.zeros(self.world_count, dtype=int)
        context.bvh = SimpleNamespace(refit=lambda: None)  # The first update only computes the bounds.
        self.update()
        context.bvh = wp.Bvh(context.lower, context.upper, groups=context.group, constructor="sah")
        context.bvh_id = context.bvh.id
        wp.launch(kernels.find_group_roots, self.world_count, [context.bvh_id, context.group_root])

    def make_model(self, **fields: Any) -> Any:
        """Return what the ray tracer takes as its `Model`, with the further `fields`."""
        return SimpleNamespace(**self._model_fields, **fields)

    def make_data(self, **fields: Any) -> Any:
        """Return what the ray tracer takes as its `Data`, with the further `fields`."""
        fields |= {name: getattr(self._data, name) for name in ("nworld", "light_xpos", "light_xdir", "flexvert_xpos")}
        return SimpleNamespace(geom_xpos=self.shapes.xpos, geom_xquat=self.shapes.xquat, **fields)

    def update(self) -> None:
        """Move the shapes to the data's current poses, and refit the hierarchy."""
        for kernel, shape_count, arguments in self._launches:
            wp.launch(kernel, (self.world_count, shape_count), arguments)
        mujoco_warp.refit_bvh(self._refit_model, self._refit_data, self.context)


def _allocate_shapes(world_count: int, shape_count: int) -> Any:
    shapes = kernels.Shapes()
    shape = (world_count, shape_count)
    shapes.xpos = wp.zeros(shape, dtype=wp.vec3)
    shapes.xquat = wp.full(shape, wp.quat(1.0, 0.0, 0.0, 0.0))
    shapes.size = wp.zeros(shape, dtype=wp.vec3)
    shapes.dataid = wp.full(shape, -1, dtype=int)
    shapes.matid = wp.full(shape, -1, dtype=int)
    shapes.rgba = wp.zeros(shape, dtype=wp.vec4)
    shapes.opaque_rgba = wp.zeros(shape, dtype=wp.vec4)
    shapes.has_translucent = wp.zeros(1, dtype=int)
    return shapes
