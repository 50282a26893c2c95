"""A call is checked and prepared once. Later ones must be told apart from it wherever they differ."""

import numpy as np
import pytest

import cuprnn
from cuprnn._core import backward, record
from cuprnn._core.operator import operator_for
from cuprnn.backends.batch import full_batch
from cuprnn.backends.interface import Signature, state_buffers
from cuprnn.backends.memory import memory_on
from tests.support import CPU, assert_same_bits, check, everywhere, host, infer, named, random_case, run


def test_a_call_with_known_forms_is_not_checked_again(monkeypatch):
    case = random_case("gru", mask=True, batch_first=True)
    first = run(case, CPU), named(*infer(case.to(CPU)))
    monkeypatch.setattr(record, "Call", None)
    monkeypatch.setattr(backward, "checked_state", None)
    assert_same_bits(run(case.mapped(np.copy), CPU), first[0])
    assert_same_bits(named(*infer(case.to(CPU))), first[1])


@pytest.mark.parametrize("settings", [{}, {"ensemble": 2}, {"output": "last"}, {"output": ("h", "c")}])
def test_a_packed_call_with_new_lengths_is_not_checked_again(monkeypatch, settings):
    def both(lengths):
        case = random_case(lengths=lengths, **settings).packed()
        if settings.get("output") != "last":  # as y is
            like_x = [
                case.x._replace(data=dy.data) for dy in (case.dy if "output" in settings else [case.dy])
            ]
            case.dy = like_x if "output" in settings else like_x[0]
        return case, run(case, CPU)

    case, expected = both([2, 6, 1, 6, 3])
    cuprnn.clear_cache()
    both([3, 7, 0, 1, 5])
    monkeypatch.setattr(record, "Call", None)
    monkeypatch.setattr(backward, "checked_state", None)
    assert_same_bits(run(case, CPU), expected)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda x, y: ({"x": x._replace(data=x.data[1:])}, y), "add up to"),
        (lambda x, y: ({"x": x._replace(data=x.data[:, 1:])}, y), "x.data must be"),
        (lambda x, y: ({"x": x._replace(data=x.data[0])}, y), "x.data must be"),
        (lambda x, y: ({"lengths": [3, 1, 2]}, y), "carries its own"),
        (lambda x, y: ({"x": cuprnn.pack_padded_sequence(np.ones((4, 3, 2)), [4, 1, 1])}, y), "mask must be"),
        (lambda x, y: ({"x": cuprnn.pack_padded_sequence(np.ones((3, 2, 2)), [3, 3])}, y), "mask must be"),
        (lambda x, y: ({}, y.data), "must be a PackedSequence"),
        (lambda x, y: ({}, y._replace(data=y.data[1:])), "dy must have"),
        (lambda x, y: ({}, y._replace(batch_sizes=np.array([3, 3]))), "other lengths"),
    ],
)
def test_a_good_packed_call_lets_no_bad_one_through(change, error):
    w, x = (
        cuprnn.init("gru", 2, 4, dtype="float64"),
        cuprnn.pack_padded_sequence(np.ones((3, 3, 2)), [3, 1, 2]),
    )
    arguments = {"x": x, "mask": np.ones((3, 3), bool)}
    y, _, tape = cuprnn.forward(w, **arguments)
    cuprnn.backward(tape, y)
    changed, dy = change(x, y)
    with pytest.raises((TypeError, ValueError), match=error):
        cuprnn.backward(cuprnn.forward(w, **arguments | changed)[2], dy)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda case: case.but(x=case.x.astype("float32")), "x must be float64"),
        (lambda case: case.but(x=case.x[:, :4]), "state.h must be"),
        (lambda case: case.but(state=(*case.state, None)), "got 3 parts"),
        (lambda case: case.but(mask=case.state.c, state=case.state[:1]), "mask must be bool"),
        (lambda case: case.but(lengths=[9] * 5), "lengths must lie"),
        (lambda case: case.but(tf32=0), "tf32 must be"),
        (lambda case: case.but(first_step=-1), "first_step"),
        (lambda case: case.but(dy=case.dy[1:]), "dy must have"),
        (lambda case: case.but(dstate=(None, case.dstate.c[:, :1])), "dstate.c must be"),
    ],
)
def test_a_good_call_lets_no_bad_one_through(change, error):
    case = random_case()
    run(case, CPU)
    with pytest.raises((TypeError, ValueError), match=error):
        run(change(case), CPU)


@everywhere
def test_arrays_of_the_same_shapes_with_other_strides_or_roles(target):
    case = random_case(precision=target.precision, mask=True, hidden_size=8)
    flags, plain = case.options["mask"], case.but(options={"seed": 1})
    for each in (
        plain,
        plain.mapped(np.asfortranarray),
        plain.but(state=(None, case.state.c)),
        plain.but(state=(case.state.h, None)),
    ):
        check(each, target)
    for name in ("mask", "reset") if target.backend != "cudnn" else ():
        check(plain.but(**{name: flags}), target)


@everywhere
@pytest.mark.parametrize(
    "settings", [{}, {"steps": 1}, {"lengths": [3, 7, 0, 1, 5], "bidirectional": True, "dropout": 0.2}]
)
def test_later_calls_follow_their_own_arrays_and_lengths(target, settings, early_graphs):
    for index in range(4):
        lengths = {"lengths": np.roll(settings["lengths"], index)} if "lengths" in settings else {}
        own = settings | lengths | {"data_seed": index, "seed": index, "num_layers": 2, "hidden_size": 8}
        own = own | {"dropout": 0.0} if target.backend == "cudnn" else own
        check(random_case(precision="float32", **own), target, scale=1.0 + index)


def through_operator(case, target, apart, wide):
    """y and dw, with the parameters as separate buffers, or as float32 under a half type."""
    w, x, dy = (
        target.put(each) for each in (case.w.to(dtype="float32") if wide else case.w, case.x, case.dy)
    )
    operator, memory = (
        operator_for(w.spec, x.dtype, w.device, "train", backend=target.backend),
        memory_on(w.device),
    )
    inputs = {f"w.{name}": each.copy() for name, each in w.items()} if apart else {"w": w.flat}
    inputs, batch, shapes = inputs | {"x": x}, full_batch(*x.shape[:2]), operator.shapes(*x.shape[:2])
    y, *states = map(memory.empty, (shapes.y, *shapes.states), (x.dtype, *operator.state_dtypes))
    dw = memory.empty(w.flat.shape, x.dtype)
    forward = operator.prepare(Signature((*inputs, "y", *state_buffers("final", states)), wide_w=wide))
    backward = operator.prepare(Signature((*inputs, "dy", "dw"), wide_w=wide, backward=True))
    saved = forward.forward(memory, batch, [*inputs.values(), y, *states], operator.scalars)
    assert (
        backward.backward(memory, batch, [*inputs.values(), dy, dw], operator.scalars, saved)
        == target.backend
    )
    return {"y": host(y), "dw": host(dw)}


def check_parameters_where_they_lie(target, settings, apart, wide):
    case = random_case(precision="float16", **settings)
    assert_same_bits(
        through_operator(case, target, apart, wide), through_operator(case, target, False, False)
    )


WHERE_THEY_LIE = pytest.mark.parametrize(
    ("settings", "apart", "wide"),
    [
        ({"num_layers": 2, "bidirectional": True, "learned_state": True}, True, False),
        ({"ensemble": 2, "hidden_size": 13}, True, False),
        ({"num_layers": 9, "steps": 2, "hidden_size": 5}, True, True),
        ({"steps": 1}, False, True),
    ],
)


@everywhere
@WHERE_THEY_LIE
def test_parameters_are_read_where_they_lie(target, settings, apart, wide):
    check_parameters_where_they_lie(target, settings, apart, wide)


def test_clear_cache_forgets_every_prepared_call():
    run(random_case(), CPU)
    assert cuprnn.memory_info().cache_entries["reference"] > 0
    cuprnn.clear_cache()
    assert not any(cuprnn.memory_info().cache_entries.values())
    assert record.slot_for.cache_info().currsize == 0
