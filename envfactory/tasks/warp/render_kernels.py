"""The kernels that run before and after MuJoCo Warp's ray tracer."""

# Warp's stubs do not describe the types of `tid` and of vectors inside a kernel.
# mypy: disable-error-code="misc,index"

from envfactory.tasks.warp.runtime import import_warp

import_warp()

import warp as wp  # noqa: E402

wp.set_module_options({"enable_backward": False})

MAX_VISIBLE_GROUP = 2
"""MuJoCo draws the groups 0 to 2 by default."""
MIN_OPAQUE_ALPHA = 0.995
"""The threshold of MuJoCo's OpenGL renderer."""
_GEOM_OBJECT_TYPE = 5
"""`mjOBJ_GEOM`."""


@wp.struct
class Shapes:
    """What the ray tracer takes as geoms: the model's geoms, sites and tendon segments, per world."""

    xpos: wp.array2d[wp.vec3]
    xquat: wp.array2d[wp.quat]
    size: wp.array2d[wp.vec3]
    dataid: wp.array2d[int]
    matid: wp.array2d[int]
    rgba: wp.array2d[wp.vec4]
    opaque_rgba: wp.array2d[wp.vec4]
    """`rgba`, in which translucent shapes are invisible."""
    has_translucent: wp.array[int]
    """One flag for all worlds."""


@wp.struct
class Appearance:
    """The fields `<object>_group`, `<object>_matid` and `<object>_rgba`, each with one row or one per world."""

    group: wp.array2d[int]
    matid: wp.array2d[int]
    rgba: wp.array2d[wp.vec4]
    mat_rgba: wp.array2d[wp.vec4]


@wp.func
def set_shape_color(shapes: Shapes, world: int, shape: int, appearance: Appearance, index: int) -> bool:
    """Give a shape the material and the color of the object `index`, and return whether it is visible."""
    material = appearance.matid[world % appearance.matid.shape[0], index]
    color = appearance.rgba[world % appearance.rgba.shape[0], index]
    if material >= 0 and color == wp.vec4(0.5, 0.5, 0.5, 1.0):  # Any other color overrides the material's.
        color = appearance.mat_rgba[world % appearance.mat_rgba.shape[0], material]
    if appearance.group[world % appearance.group.shape[0], index] > MAX_VISIBLE_GROUP or color[3] <= 0.0:
        color = wp.vec4()
    opaque_color = color
    if color[3] > 0.0 and color[3] < MIN_OPAQUE_ALPHA:
        opaque_color = wp.vec4()
        shapes.has_translucent[0] = 1
    shapes.matid[world, shape] = material
    shapes.rgba[world, shape] = color
    shapes.opaque_rgba[world, shape] = opaque_color
    return color[3] > 0.0


@wp.kernel
def write_object_shapes(
    object_ids: wp.array[int],
    first_shape: int,
    appearance: Appearance,
    xpos: wp.array2d[wp.vec3],
    xquat: wp.array2d[wp.quat],
    size: wp.array2d[wp.vec3],
    dataid: wp.array2d[int],
    shapes: Shapes,
) -> None:
    """Copy geoms or sites to consecutive shapes. An invisible one gets no size and no mesh, so that rays miss it."""
    world, offset = wp.tid()
    index = object_ids[offset]
    shape = first_shape + offset
    shapes.xpos[world, shape] = xpos[world, index]
    shapes.xquat[world, shape] = xquat[world, index]
    if set_shape_color(shapes, world, shape, appearance, index):
        shapes.size[world, shape] = size[world % size.shape[0], index]
        shapes.dataid[world, shape] = dataid[world % dataid.shape[0], index]
    else:
        shapes.size[world, shape] = wp.vec3()
        shapes.dataid[world, shape] = -1


@wp.kernel
def find_group_roots(bvh_id: wp.uint64, roots: wp.array[int]) -> None:
    world = wp.tid()
    roots[world] = wp.bvh_get_group_root(bvh_id, world)


@wp.kernel
def fit_lens(
    fovy: wp.array2d[float],
    sensorsize: wp.array2d[wp.vec2],
    intrinsic: wp.array2d[wp.vec4],
    aspect_ratio: float,
    is_orthographic: bool,
    stretched_sensorsize: wp.array2d[wp.vec2],
    stretched_intrinsic: wp.array2d[wp.vec4],
    frustum: wp.array[wp.vec4],
) -> None:
    """Give a camera's sensor the image's aspect ratio. OpenGL stretches it, and the ray tracer would crop it.

    `frustum` gets the center (x, y), the width and the height of the directions of its rays, at z = -1.
    """
    world = wp.tid()
    size = sensorsize[world % sensorsize.shape[0], 0]
    lens = intrinsic[world % intrinsic.shape[0], 0]  # The focal lengths, and the principal point.
    height = 2.0 * wp.tan(0.5 * wp.radians(fovy[world % fovy.shape[0], 0]))
    frustum[world] = wp.vec4(0.0, 0.0, aspect_ratio * height, height)
    scale = 1.0
    if size[1] != 0.0:
        scale = aspect_ratio * size[1] / size[0]
        frustum[world] = wp.vec4(lens[2] / lens[0], -lens[3] / lens[1], size[0] / lens[0], size[1] / lens[1])
    if is_orthographic:
        frustum[world] = wp.vec4()
    stretched_sensorsize[world, 0] = wp.vec2(scale * size[0], size[1])
    stretched_intrinsic[world, 0] = wp.cw_mul(lens, wp.vec4(scale, 1.0, scale, 1.0))


@wp.func
def _sample_cube_map(cube_map: wp.array3d[wp.uint32], direction: wp.vec3) -> wp.uint32:
    """Return the texel in a direction of the world. The faces are in MuJoCo's order: +x, -x, +z, -z, -y, +y."""
    magnitude = wp.abs(direction)
    point = direction * (1.0 / wp.max(magnitude))
    face = wp.where(point[1] < 0.0, 4, 5)
    right = -wp.sign(point[1]) * point[0]
    down = -point[2]
    if magnitude[0] >= magnitude[1] and magnitude[0] >= magnitude[2]:
        face = wp.where(point[0] > 0.0, 0, 1)
        right = wp.sign(point[0]) * point[1]
    elif magnitude[2] >= magnitude[1]:
        face = wp.where(point[2] > 0.0, 2, 3)
        right = point[0]
        down = -wp.sign(point[2]) * point[1]
    width = cube_map.shape[1]
    row = wp.clamp(int(0.5 * (down + 1.0) * float(width)), 0, width - 1)
    column = wp.clamp(int(0.5 * (right + 1.0) * float(width)), 0, width - 1)
    return cube_map[face, row, column]


@wp.func
def _get_channel(packed_color: wp.uint32, channel: int) -> wp.uint8:
    return wp.uint8(packed_color >> wp.uint32(16 - 8 * channel))


@wp.func
def _get_shape(hit: wp.vec2i) -> int:
    """Return the shape that a ray has hit, or -1 for the sky or a flex."""
    return wp.where(hit[1] == _GEOM_OBJECT_TYPE, hit[0], -1)


@wp.kernel
def convert_rgb(
    packed_colors: wp.array2d[wp.uint32],
    size: wp.vec2i,
    frustum: wp.array[wp.vec4],
    cam_xmat: wp.array2d[wp.mat33],
    sky: wp.array3d[wp.uint32],
    images: wp.array3d[wp.uint8],
) -> None:
    """Unpack the colors to uint8, and draw the sky where a ray has hit nothing, which leaves its pixel at 0."""
    world, pixel = wp.tid()
    packed_color = packed_colors[world, pixel]
    if packed_color == wp.uint32(0):
        bounds = frustum[wp.min(world, frustum.shape[0] - 1)]
        x = bounds[0] + bounds[2] * ((float(pixel % size[1]) + 0.5) / float(size[1]) - 0.5)
        y = bounds[1] - bounds[3] * ((float(pixel // size[1]) + 0.5) / float(size[0]) - 0.5)
        packed_color = _sample_cube_map(sky, cam_xmat[world, 0] @ wp.vec3(x, y, -1.0))
    for channel in range(3):
        images[world, pixel, channel] = _get_channel(packed_color, channel)


@wp.kernel
def convert_depth(depths: wp.array2d[float], far: float, images: wp.array3d[float]) -> None:
    """The ray tracer gives the sky a depth of 0, and the sensor that of the far plane."""
    world, pixel = wp.tid()
    depth = depths[world, pixel]
    images[world, pixel, 0] = wp.where(depth > 0.0, wp.min(depth, far), far)


@wp.kernel
def convert_segmentation(hits: wp.array2d[wp.vec2i], geom_ids: wp.array[int], images: wp.array3d[int]) -> None:
    world, pixel = wp.tid()
    shape = _get_shape(hits[world, pixel])
    geom_id = -1
    if shape >= 0:
        geom_id = geom_ids[shape]
    images[world, pixel, 0] = geom_id


@wp.kernel
def overlay_rgb(
    hits: wp.array2d[wp.vec2i],
    rgba: wp.array2d[wp.vec4],
    packed_colors: wp.array2d[wp.uint32],
    images: wp.array3d[wp.uint8],
) -> None:
    """Blend the nearest translucent shape over the image of the opaque ones."""
    world, pixel = wp.tid()
    shape = _get_shape(hits[world, pixel])
    if shape >= 0:
        alpha = rgba[world, shape][3]
        if alpha < MIN_OPAQUE_ALPHA:
            opacity = alpha * (2.0 - alpha)  # MuJoCo's OpenGL renderer blends each translucent geom twice.
            for channel in range(3):
                front = float(_get_channel(packed_colors[world, pixel], channel))
                back = float(images[world, pixel, channel])
                images[world, pixel, channel] = wp.uint8(wp.lerp(back, front, opacity) + 0.5)


@wp.kernel
def overlay_segmentation(
    hits: wp.array2d[wp.vec2i], rgba: wp.array2d[wp.vec4], geom_ids: wp.array[int], images: wp.array3d[int]
) -> None:
    """Write the IDs of translucent shapes over those of the opaque ones."""
    world, pixel = wp.tid()
    shape = _get_shape(hits[world, pixel])
    if shape >= 0 and rgba[world, shape][3] < MIN_OPAQUE_ALPHA:
        images[world, pixel, 0] = geom_ids[shape]
