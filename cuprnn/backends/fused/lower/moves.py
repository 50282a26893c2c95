"""The launches of rows.cu."""

from collections.abc import Mapping

from cuprnn._compiler.graph import Name
from cuprnn.backends.affine import Number, variable
from cuprnn.backends.fused.lower.scope import PADDED_STEPS, SIZE, STEPS, TABLES, Site
from cuprnn.backends.fused.plan import ceil_div
from cuprnn.backends.fused.runtime.compiler import Source
from cuprnn.backends.fused.runtime.launches import Kernel, KernelLaunch
from cuprnn.backends.fused.runtime.structs import struct
from cuprnn.backends.fused.schedule import Shape
from cuprnn.backends.passes.ir import POSITIONS, SEQUENCES

_FILE, UPLOADED = "rows.cu", 256
_THREADS, _CHUNK, _BLOCKS_PER_SM, _JOINED = 256, 8, 16, 32
_ORDERS: dict[str | int, int] = {POSITIONS: 1, SEQUENCES: 2}
_MERGES = ("concat", "sum", "mean", "mul")


def source_of(precision: str) -> Source:
    return Source.of(_FILE, {"precision": "float32" if precision == "tf32" else precision})


def move(site: Site) -> list[KernelLaunch]:
    """For each of `ir.MOVES`."""
    op, task, spec = site.op, site.scope.task, site.scope.task.spec
    width, fields = spec.input_size, dict[str, object]()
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
        fields |= {"members": 1, "summed": task.members}
    for role in {"source", "target", "factors"} & site.roles.keys():
        fields[role] = _rows(site, role)

    if "target" in op.writes and op.writes["target"].rows == POSITIONS:
        fields["steps"] = PADDED_STEPS  # the caller's array may go on after the longest sequence
    return [_copy(site, width, fields)]


def append(site: Site) -> list[KernelLaunch]:
    """Part after part, since each also clears the columns that follow it."""
    mask, first_column, launches = site.bound("mask"), 0, []
    for role in (role for role in site.op.reads if role != "mask"):
        fields = {"source": _rows(site, role), "target": _rows(site, "target"), "first_column": first_column}
        fields |= {"mask": mask.address, "mask_stride": mask.member}
        width = site.roles[role].blocks * site.roles[role].width
        launches.append(_copy(site, width, fields))
        first_column += width
    return launches


def detach(site: Site) -> list[KernelLaunch]:
    task, launches = site.scope.task, []
    start, (address, *layout) = task.spec.layer_input_size(site.number), _rows(site, "source")
    if "target" in site.roles:
        launches.append(_copy(site, start, {role: _rows(site, role) for role in ("source", "target")}))
    for each in task.given:
        if (role := ("dgiven", each.name)) in site.roles:
            target, lanes = site.bound(role), min(_CHUNK if each.shared else 32, _lanes_for(each.width))
            fields = {
                "batch": site.scope.batch,
                "source": (address + start * task.dtype.itemsize, *layout),
                "target": target.address + target.direction * (site.number * task.spec.directions),
                "direction_stride": target.direction,
                "member_stride": target.member,
                "width": each.width,
                "is_shared": each.shared,
                "members": task.members,
                "directions": task.spec.directions,
                "lanes": lanes,
            }
            sums = task.members * (1 if each.shared else site.scope.shape.size) * ceil_div(each.width, lanes)
            launches.append(_launch(site, "sum_given", "GivenSum", sums * _THREADS, fields, 8 * _THREADS))
        start += each.width
    return launches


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


def _rows(site: Site, role: Name) -> tuple[Number, ...]:
    """The fields of a struct `Rows`. A single row serves all sequences."""
    own, buffer = site.bound(role), site.roles[role]
    pitch = 0 if buffer.rows == 1 else buffer.blocks * buffer.pitch
    return own.origin(site.extent), pitch, own.member, _ORDERS.get(buffer.rows, 0)


def _lanes_for(items: int) -> int:
    return min(32, 1 << (items - 1).bit_length())


def _copy(site: Site, width: int, fields: Mapping[str, object]) -> KernelLaunch:
    """A launch of `move_rows`, which is a plain copy of the extent's rows but for what `fields` say."""
    scope, extent, members = site.scope, site.extent, site.scope.task.members
    lanes = _lanes_for(ceil_div(width, _CHUNK)) if "target" in fields else 1
    plain: dict[str, object] = {
        "batch": scope.batch,
        "noise": scope.noise,
        "directions": 1,
        "members": members,
    }
    plain |= {"first_step": extent.first_step, "steps": extent.steps, "width": width, "lanes": lanes}
    return _launch(site, "move_rows", "Arguments", members * extent.most_rows * lanes, {**plain, **fields})


def _launch(
    site: Site, name: str, kind: str, threads: int, fields: Mapping[str, object], shared_bytes: int = 0
) -> KernelLaunch:
    planner = site.scope.planner
    blocks = min(_BLOCKS_PER_SM * planner.gpu.limits.sms, ceil_div(threads, _THREADS))
    kernel = Kernel(source_of(planner.precision), name, _THREADS, shared_bytes)
    return KernelLaunch(kernel, blocks, struct(_FILE, kind, JOINED=_JOINED), fields)
