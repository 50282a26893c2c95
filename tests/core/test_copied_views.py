"""An optimiser that holds named views, and is copied along with the weights, trains them or fails."""

import copy
import pickle

import pytest

import cuprnn

each_kind = pytest.mark.parametrize("wrap", [lambda w: w, lambda w: cuprnn.Stack([w])], ids=["one", "stack"])
WAYS = {
    "deepcopy": copy.deepcopy,
    "views first": lambda both: copy.deepcopy(both[::-1])[::-1],
    "pickle": lambda both: pickle.loads(pickle.dumps(both)),
}


@each_kind
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", WAYS)
def test_a_copied_view_follows_its_weights_or_cannot_be_written_to(way, device, wrap):
    w = wrap(cuprnn.init("gru", 3, 3, ensemble=2, device=device))
    first, *others = w
    views = [*(w.gate(first, gate) for gate in "rzn"), *(w[name] for name in others)]
    twin, held = WAYS[way]((w, views))
    assert (twin.flat == w.flat).all()
    for view in held:
        if device == "cpu" and way != "deepcopy":
            with pytest.raises(ValueError, match="read-only"):
                view -= 1
        else:
            view[...] = 0
    assert w.flat.all() and bool(twin.flat.any()) == (device == "cpu" and way != "deepcopy")
    assert all(getattr(each.flags, "writeable", True) for each in (*views, *twin.values()))


@each_kind
def test_views_that_nobody_holds_are_not_stored(wrap):
    w = wrap(cuprnn.init("gru", 3, 3))
    before = pickle.dumps(w)
    held = dict(w)
    assert copy.copy(w).flat is w.flat and all(view.flags.writeable for view in held.values())
    del held
    assert pickle.dumps(w) == before
