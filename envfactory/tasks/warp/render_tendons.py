"""Divides spatial tendons into capsules, as MuJoCo draws them."""

# Warp's stubs do not describe the types of `tid` and of vectors inside a kernel.
# mypy: disable-error-code="misc,index"

import mujoco
import numpy as np

from envfactory.tasks.warp.render_kernels import Appearance, Shapes, set_shape_color

import warp as wp  # isort: skip (`render_kernels` initializes it)

wp.set_module_options({"enable_backward": False})

_PULLEY = -2
"""The value of `wrap_obj` at a pulley, which separates two branches of a tendon."""
_PATH_POINT_COUNTS = {
    int(mujoco.mjtWrap.mjWRAP_SITE): 1,
    int(mujoco.mjtWrap.mjWRAP_PULLEY): 1,
    int(mujoco.mjtWrap.mjWRAP_SPHERE): 2,
    int(mujoco.mjtWrap.mjWRAP_CYLINDER): 2,
}
_MAX_STRING_SEGMENTS = 99
# The types of tendon. A string sags while it is shorter than its limit, or than its spring's rest length.
_STRAIGHT, _LIMITED_STRING, _ELASTIC_STRING = range(3)


def list_tendon_segments(model: mujoco.MjModel, tendon_ids: list[int]) -> list[tuple[int, int, int, int]]:
    """Return each segment that a tendon can have: the tendon's ID and type, an index, and the number of segments."""
    segments = []
    for tendon_id in tendon_ids:
        wrap_types = model.wrap_type[model.tendon_adr[tendon_id] :][: model.tendon_num[tendon_id]]
        segment_count = sum(_PATH_POINT_COUNTS.get(wrap_type, 0) for wrap_type in wrap_types.tolist()) - 1
        tendon_type = _classify_tendon(model, tendon_id) if segment_count == 1 else _STRAIGHT
        if tendon_type != _STRAIGHT:
            segment_count = min(model.vis.quality.numslices, _MAX_STRING_SEGMENTS)
        segments += [(tendon_id, tendon_type, index, segment_count) for index in range(segment_count)]
    return segments


def _classify_tendon(model: mujoco.MjModel, tendon_id: int) -> int:
    """Return the type of a tendon between two sites."""
    has_gravity = model.opt.gravity.any() and not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_GRAVITY)
    actuated_ids = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_TENDON, 0]
    has_friction = model.tendon_damping[tendon_id] or model.tendon_frictionloss[tendon_id]
    if not has_gravity or has_friction or np.isin(tendon_id, actuated_ids):
        return _STRAIGHT
    if model.tendon_stiffness[tendon_id]:
        shortest, longest = model.tendon_lengthspring[tendon_id]
        return _ELASTIC_STRING if shortest == 0 and longest > 0 else _STRAIGHT
    return _LIMITED_STRING if model.tendon_limited[tendon_id] and model.tendon_range[tendon_id, 0] == 0 else _STRAIGHT


@wp.func
def _get_path_point(wrap_xpos: wp.array2d[wp.spatial_vector], world: int, point: int) -> wp.vec3:
    pair = wrap_xpos[world, point // 2]
    return wp.where(point % 2 == 0, wp.spatial_top(pair), wp.spatial_bottom(pair))


@wp.func
def _compute_catenary_point(start: wp.vec3, end: wp.vec3, up: wp.vec3, length: float, fraction: float) -> wp.vec3:
    """Return the point of a hanging string of `length` at a `fraction` of the horizontal distance."""
    rise = wp.dot(end - start, up)
    horizontal = end - start - rise * up
    span = wp.max(wp.length(horizontal), 1e-4 * length)
    if span * span + rise * rise >= 0.9999 * length * length:
        return wp.lerp(start, end, fraction)
    # Solve sinh(half_angle) / half_angle = ratio by Newton's method, from an upper bound.
    ratio = wp.sqrt(length * length - rise * rise) / span
    half_angle = wp.min(wp.sqrt(6.0 * (ratio - 1.0)), 2.0 * wp.log(2.0 * ratio) + 1.0)
    if ratio > 1.001:
        for _ in range(6):
            scaled = ratio * half_angle
            root = wp.sqrt(scaled * scaled + 1.0)
            half_angle -= (wp.log(scaled + root) - half_angle) / (ratio / root - 1.0)
    tilt = 0.5 * wp.log((length + rise) / (length - rise))
    height = span / half_angle * wp.sinh(half_angle * fraction) * wp.sinh(half_angle * (fraction - 1.0) + tilt)
    return start + fraction * horizontal + height * up


@wp.kernel
def write_tendon_shapes(
    segments: wp.array[wp.vec4i],
    first_shape: int,
    appearance: Appearance,
    up: wp.vec3,
    tendon_width: wp.array2d[float],
    tendon_range: wp.array2d[wp.vec2],
    tendon_lengthspring: wp.array2d[wp.vec2],
    ten_wrapadr: wp.array2d[int],
    ten_wrapnum: wp.array2d[int],
    wrap_obj: wp.array2d[wp.vec2i],
    wrap_xpos: wp.array2d[wp.spatial_vector],
    shapes: Shapes,
) -> None:
    """Make a capsule of each of `segments`, from `list_tendon_segments`, or hide it if the current path lacks it."""
    world, offset = wp.tid()
    tendon = segments[offset][0]
    tendon_type = segments[offset][1]
    index = segments[offset][2]
    shape = first_shape + offset
    path_index = wp.where(tendon_type == _STRAIGHT, index, 0)
    point = ten_wrapadr[world, tendon] + path_index
    if set_shape_color(shapes, world, shape, appearance, tendon) and path_index + 1 < ten_wrapnum[world, tendon]:
        start_object = wrap_obj[world, point // 2][point % 2]
        end_object = wrap_obj[world, (point + 1) // 2][(point + 1) % 2]
        if start_object != _PULLEY and end_object != _PULLEY:
            start = _get_path_point(wrap_xpos, world, point)
            end = _get_path_point(wrap_xpos, world, point + 1)
            if tendon_type != _STRAIGHT:
                length = tendon_range[world % tendon_range.shape[0], tendon][1]
                if tendon_type == _ELASTIC_STRING:
                    length = tendon_lengthspring[world % tendon_lengthspring.shape[0], tendon][1]
                step = 1.0 / float(segments[offset][3])
                segment_start = _compute_catenary_point(start, end, up, length, step * float(index))
                end = _compute_catenary_point(start, end, up, length, step * float(index + 1))
                start = segment_start
            radius = tendon_width[world % tendon_width.shape[0], tendon]
            if start_object >= 0 and end_object >= 0:  # MuJoCo draws the chord inside a wrapped geom thinner.
                radius *= 0.5
            axis = wp.normalize(end - start)
            if axis[2] < 0.0:
                axis = -axis
            shapes.xpos[world, shape] = 0.5 * (start + end)
            # The rotation from the z axis to `axis`, in MuJoCo's order (w, x, y, z).
            shapes.xquat[world, shape] = wp.normalize(wp.quat(1.0 + axis[2], -axis[1], axis[0], 0.0))
            shapes.size[world, shape] = wp.vec3(radius, 0.5 * wp.length(end - start), 0.0)
            return
    shapes.size[world, shape] = wp.vec3()
    shapes.rgba[world, shape] = wp.vec4()
    shapes.opaque_rgba[world, shape] = wp.vec4()
