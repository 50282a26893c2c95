"""A call's `Form`, settled for its sizes: which GEMMs need no copies, and which move into the time loop."""

from cuprnn.backends.fused import grouped
from cuprnn.backends.fused.direct import Direct, Gemm
from cuprnn.backends.fused.layout import Form
from cuprnn.backends.fused.plan import grouped as planning
from cuprnn.backends.fused.plan import inside, padded
from cuprnn.backends.fused.program import Program

_ROOM = 4 << 20  # for split-K
# Without copies a pass needs less memory, which is worth a little time.
_MOST_LOSS = 1.1


def settled(program: Program, form: Form, size: int, rows: int, dense: bool, is_aligned: bool) -> Form:
    """`form` has only the copies that the caller's arrays call for. `rows` is the top of their bucket."""
    task, spec, size = program.task, program.task.spec, padded(size)
    direct = is_direct(program, size, rows, dense)
    is_odd, output_pitch = (
        spec.input_size % 8 > 0,
        task.state_sizes[0] if direct else padded(task.state_sizes[0]),
    )
    form = form._replace(
        direct=direct,
        one_step=form.one_step and direct and all(layer.direct.product for layer in program.layers),  # type: ignore[union-attr]
        # Masked rows become zeros in a copy, or their NaN would reach dW.
        gathers_x=form.gathers_x or task.mask or (is_odd and not direct),
        copies_y=form.copies_y or (form.has_y and spec.output_size != spec.directions * output_pitch),
        copies_dx=None if form.copies_dx is None else form.copies_dx or (is_odd and not direct),
    )
    # The loops need an aligned x. Inference has copied one that is not, so its memory does not depend on that.
    if form.wavefront or form.one_step or not (is_aligned or task.mode == "infer"):
        return form
    if not form.backward:
        return form._replace(inside=_feeds_inside(program, size, rows, dense, direct))
    masked = task.mask or form.truncates
    return (
        form._replace(inside=_sums_inside(program, size, rows, dense, direct, masked))
        if form.dw_itemsize
        else form
    )


def is_direct(program: Program, size: int, rows: int, dense: bool) -> bool:
    """Whether grouped.cu should beat cuBLAS and its padded copies. Both passes must agree on that."""
    task, numbers = program.task, range(len(program.layers))
    passes = (False, True)[: 1 + (task.mode == "train")]
    if any(layer.direct is None for layer in program.layers):
        return False
    if any(program.tiled_plan(n, backward, task.mask, size, dense) for n in numbers for backward in passes):
        return False
    fed = _feeds_inside(program, size, rows, dense, True)
    summed = _sums_inside(program, size, rows, dense, True, task.mask) if task.mode == "train" else ()
    own, library = 0.0, _copy_time(program, rows, dense)
    for number in numbers:
        direct = _direct(program, number)
        backward = [direct.dx, *direct.dw * (number not in summed)] if direct.dx else []
        for gemms in filter(None, ([direct.feed] * (number not in fed), backward)):
            problems = tuple(grouped.problem_of(program, gemm, rows) for gemm in gemms)
            own += planning.best_cut(problems, program.precision, _ROOM, program.gpu.limits).time
            library += _library_time(program, gemms, rows)
    return own <= _MOST_LOSS * library


def _feeds_inside(program: Program, size: int, rows: int, dense: bool, direct: bool) -> tuple[int, ...]:
    def takes_x(number: int) -> bool:
        tiled = None if direct else program.tiled_plan(number, False, program.task.mask, size, dense)
        return bool(
            tiled.product.inputs if tiled else program.fed_plan(number, size, _steps(size, rows), direct)
        )

    return tuple(filter(takes_x, range(len(program.layers))))


def _sums_inside(
    program: Program, size: int, rows: int, dense: bool, direct: bool, masked: bool
) -> tuple[int, ...]:
    def sums(number: int) -> bool:
        problem = number, True, masked, size
        if program.obstacle or (not direct and program.tiled_plan(*problem, dense)):
            return False
        plan, outside = program.inside_plan(*problem, direct), program.plan(*problem)
        if not (plan and outside):
            return False
        saved = _library_time(program, _direct(program, number).dw, rows)
        return bool(inside.summing_plan(plan, outside, saved, _steps(size, rows), program.strands))

    return tuple(filter(sums, range(len(program.layers))))


def _steps(size: int, rows: int) -> int:
    """The most that a dense batch of the bucket has."""
    return max(1, rows // size)


def _direct(program: Program, number: int) -> Direct:
    direct = program.layers[number].direct
    assert direct is not None
    return direct


def _library_time(program: Program, gemms: list[Gemm], rows: int) -> float:
    """cuBLAS takes all spans at once, padded."""
    problems = [grouped.problem_of(program, gemm, rows) for gemm in gemms]
    calls = sum(program.task.spec.directions if gemm.c.view.buffer == "dx" else 1 for gemm in gemms)
    return planning.library_time(problems, calls, program.precision, program.gpu.limits)


def _copy_time(program: Program, rows: int, dense: bool) -> float:
    """What cuBLAS needs for odd sizes: W, x and y padded, and in training the gradients of all three."""
    task, spec = program.task, program.task.spec
    hidden, trains = task.state_sizes[0], task.mode == "train"
    layer_bytes, row_bytes = program.weights_bytes // spec.num_layers, rows * task.dtype.itemsize
    copies = []
    for number, layer in enumerate(program.layers):
        copies += [layer_bytes // 2, *[3 * layer_bytes // 2] * trains] * bool(layer.pads)
        is_linked = dense if number == spec.num_layers - 1 else spec.directions > 1 and not task.dropout
        copies += [row_bytes * spec.directions * hidden] * (1 + trains) * (hidden % 8 > 0 and is_linked)
    copies += [row_bytes * spec.input_size] * (1 + trains) * (spec.input_size % 8 > 0 and dense)
    return sum(planning.copy_time(task.members * nbytes) for nbytes in copies)
