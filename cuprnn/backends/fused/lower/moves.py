"""The launches of rows.cu."""

from collections.abc import Mapping

from cuprnn.backends.affine import variable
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
        fields["flags"] = site.bound("flags").address
        fields |= {"flag_directions": spec.directions, "reversed": spec.reverse}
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
    scope, starts = site.scope, site.scope.described.parts_of_w()
    parts = [(scope.bind(part).address, start, part.width) for part, start in starts.items()]
    target, members = site.op.writes["w"], scope.task.members
    fields = {"target": scope.bind(target).address, "size": target.width, "members": members}
    fields["is_wide"] = scope.signature.wide_w
    groups = (parts[first : first + _JOINED] for first in range(0, len(parts), _JOINED))
    threads = members * ceil_div(max((part.width for part in starts), default=0), _CHUNK)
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
    return [_launch(site, "truncate_flags", "Truncation", scope.task.members * scope.shape.size, fields)]


def upload(precision: str, shape: Shape, count: int) -> list[KernelLaunch]:
    """The batch's tables in `count` launches, from `Batch.lengths_and_order` at "host_tables"."""
    kernel, launches = Kernel(source_of(precision), "upload", _THREADS), []
    fields = {"lengths": TABLES, "callers": TABLES + 4 * SIZE, "offsets": TABLES + 8 * SIZE, "steps": STEPS}
    blocks = min(_BLOCKS_PER_SM, ceil_div(4 * shape.most_rows, shape.size * _THREADS))
    arguments = struct(_FILE, "Upload", UPLOADED=UPLOADED)
    for first in range(0, count * UPLOADED, UPLOADED):
        own = UPLOADED if first < (count - 1) * UPLOADED else SIZE - first
        source = variable("host_tables") + 4 * first
        payload = ("own_lengths", source, own * 4), ("own_callers", source + 4 * SIZE, own * 4)
        own_fields = {**fields, "first": first, "count": own}
        launches.append(KernelLaunch(kernel, blocks, arguments, own_fields, payload))
    return launches


def _launch(site: Site, name: str, kind: str, threads: int, fields: Mapping[str, object]) -> KernelLaunch:
    planner = site.scope.planner
    blocks = min(_BLOCKS_PER_SM * planner.gpu.limits.sms, ceil_div(threads, _THREADS))
    kernel = Kernel(source_of(planner.precision), name, _THREADS)
    return KernelLaunch(kernel, blocks, struct(_FILE, kind, JOINED=_JOINED), fields)
