from hypothesis import given, settings
from hypothesis import strategies as st

from cuprnn.backends.affine import evaluated
from cuprnn.backends.passes import place

BUFFERS = st.tuples(st.integers(0, 5000), st.integers(0, 300), st.integers(0, 7), st.integers(0, 7))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(BUFFERS, max_size=10), st.integers(4, 9))
def test_buffers_that_are_in_use_together_never_overlap_at_any_size_of_the_bucket(buffers, bits):
    sizes = {key: place.CAPACITY * per_row + fixed for key, (fixed, per_row, *_) in enumerate(buffers)}
    uses = [[key for key, (_, _, *moments) in enumerate(buffers) if now in moments] for now in range(8)]
    offsets, end = place.by_lifetimes(uses, sizes, 1 << bits)
    for rows in {(1 << bits - 1) + 1, 3 << bits - 2, 1 << bits}:
        values = {"capacity": place.capacity_for(rows)}
        for now in range(8):
            live = [
                key for key, (_, _, *moments) in enumerate(buffers) if min(moments) <= now <= max(moments)
            ]
            top = 0
            for start, size in sorted(
                (evaluated(offsets[key], values), evaluated(sizes[key], values)) for key in live
            ):
                assert start % place.ALIGNMENT == 0
                assert start >= top or not size
                top = max(top, start + size)
            assert top <= evaluated(end, values)


def test_a_chain_needs_room_for_two_links():
    sizes = dict.fromkeys(range(50), place.CAPACITY * 64)
    assert place.by_lifetimes([[key, key + 1] for key in range(49)], sizes, 1024).end == place.CAPACITY * 128
