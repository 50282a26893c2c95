"""The launches of rows.cu."""

from collections.abc import Mapping

from cuprnn._layout import layout_of
from cuprnn.backends.affine import Number, variable
from cuprnn.backends.fused.lower.scope import PADDED_STEPS, SIZE, STEPS, TABLES, Site
from cuprnn.backends.fused.plan import ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import Kernel, KernelLaunch
from cuprnn.backends.fused.runtime.structs import struct
from cuprnn.backends.fused.schedule import Shape
from cuprnn.backends.passes.ir import POSITIONS

_FILE, UPLOADED = "rows.cu", 256
_THREADS, _CHUNK, _BLOCKS_PER_SM, _JOINED = 256, 8, 16, 32
_MERGES = ("concat", "sum", "mean", "mul")


def source_of(precision: str) -> Source:
    return Source.of(_FILE, {"precision": "float32" if precision == "tf32" else precision})


def move(site: Site) -> list[KernelLaunch]:
    """For each of `ir.MOVES`."""
    scope, op, extent, task = site.scope, site.op, site.extent, site.scope.task
    spec, members, width = task.spec, task.members, task.spec.input_size
    fields: dict[str, object] = {"batch": scope.batch, "noise": scope.noise, "directions": 1}
    if op.kind == "pack":
        for name in ("mask", "reset"):
            fields |= {name: site.bound(name).address, f"{name}_stride": site.bound(name).member}
        fields |= {
            "flags": site["flags"].address,
            "flag_directions": spec.directions,
            "reversed": spec.reverse,
        }
    elif op.kind != "unpack":
        split = op.reads["source"] if op.kind == "merge" else op.writes["target"]
        width = split.width
        fields |= {"directions": spec.directions, "split_pitch": split.pitch, "backward": op.kind == "split"}
        fields |= {"merge": _MERGES.index(spec.layer_merge(op.layer)), "layer": op.layer}
        fields["drops"] = task.drops_after(op.layer)
    elif op.writes["target"].shared:
        members, fields["summed"] = 1, members
    for role in {"source", "target", "factors"} & site.roles.keys():
        own, buffer = site.bound(role), site.roles[role]
        fields[role] = own.origin(extent), buffer.blocks * buffer.pitch, own.member, buffer.rows == POSITIONS

    target = op.writes.get("target")
    lanes = min(32, 1 << (ceil_div(width, _CHUNK) - 1).bit_length()) if target else 1
    # The caller's array may go on after the longest sequence.
    fields["steps"] = PADDED_STEPS if target and target.rows == POSITIONS else extent.steps
    fields |= {"first_step": extent.first_step, "members": members, "width": width, "lanes": lanes}
    return [_launch(site, "move_rows", "Arguments", members * extent.most_rows * lanes, fields)]


def join(site: Site) -> list[KernelLaunch]:
    scope, layout, arguments = site.scope, layout_of(site.scope.task.spec), site.scope.described.arguments
    starts = (
        {"w": 0} if "w" in arguments else {f"w.{name}": slot.offset for name, slot in layout.slots.items()}
    )
    parts: list[tuple[Number, ...]] = [
        (scope.bind(arguments[name]).address, start, arguments[name].width) for name, start in starts.items()
    ]
    fields = {
        "target": scope.bind(site.op.writes["w"]).address,
        "size": layout.size,
        "members": scope.task.members,
    }
    fields["is_wide"] = scope.described.signature.wide_w
    groups = (parts[first : first + _JOINED] for first in range(0, len(parts), _JOINED))
    threads = scope.task.members * ceil_div(
        max((arguments[name].width for name in starts), default=0), _CHUNK
    )
    return [_launch(site, "join", "Join", threads, {**fields, "parts": own}) for own in groups if threads]


def truncate(site: Site) -> list[KernelLaunch]:
    scope, op = site.scope, site.op
    fields = {
        "batch": scope.batch,
        "flags": scope.bind(op.reads["flags"]).address if op.reads else 0,
        "window": scope.bind(op.writes["flags"]).address,
        "whole": site.bound("whole").address,
        "members": scope.task.members,
        "steps": variable("truncate"),
        "reversed": scope.task.spec.reverse,
    }
    return [
        _launch(site, "truncate_flags", "Truncation", scope.task.members * scope.schedule.shape.size, fields)
    ]


def upload(precision: str, shape: Shape, count: int) -> list[KernelLaunch]:
    """The batch's tables in `count` launches, from `Batch.lengths_and_order` at "host_tables"."""
    kernel, launches = Kernel(source_of(precision), "upload", _THREADS), []
    fields = {"lengths": TABLES, "callers": TABLES + 4 * SIZE, "offsets": TABLES + 8 * SIZE, "steps": STEPS}
    blocks = min(_BLOCKS_PER_SM, ceil_div(4 * shape.most_rows, shape.size * _THREADS))
    for first in range(0, count * UPLOADED, UPLOADED):
        own = UPLOADED if first < (count - 1) * UPLOADED else SIZE - first
        source = variable("host_tables") + 4 * first
        payload = ("own_lengths", source, own * 4), ("own_callers", source + 4 * SIZE, own * 4)
        arguments = struct(_FILE, "Upload", UPLOADED=UPLOADED)
        launches.append(
            KernelLaunch(kernel, blocks, arguments, {**fields, "first": first, "count": own}, payload)
        )
    return launches


def _launch(site: Site, name: str, kind: str, threads: int, fields: Mapping[str, object]) -> KernelLaunch:
    planner = site.scope.planner
    blocks = min(_BLOCKS_PER_SM * planner.gpu.limits.sms, ceil_div(threads, _THREADS))
    kernel = Kernel(source_of(planner.precision), name, _THREADS)
    return KernelLaunch(kernel, blocks, struct(_FILE, kind, JOINED=_JOINED), fields)
