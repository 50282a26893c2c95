"""Right answers that owe nothing to the tracer, the graph's gradient or a back end.

by_hand      the built-in cells and their gradients, derived by hand
by_step      any cell, by calling its `step` on arrays
plain_loop   either over time, layers and members, with every option
"""

import numpy as np
import pytest

from tests.oracle.plain_loop import PlainLoop
from tests.support import assert_results_close, infer, named, run, widened


def verify(case, target):
    """A float64 case with padded x: all results, and every gradient by hand or by finite differences."""
    assert case.precision == "float64"
    results, loop = run(case, target), PlainLoop(case, training=True)
    if isinstance(case.w.spec.cell, str) and not isinstance(case.dy, list):
        assert_results_close(results, loop.outputs | loop.gradients(), case)
    else:
        assert_results_close({name: results[name] for name in loop.outputs}, loop.outputs, case)
        _assert_slopes(case, results, loop)
    assert_results_close(named(*infer(case.to(target))), PlainLoop(case, training=False).outputs, case)
    return results


def _assert_slopes(case, gradients, first, step=1e-6):
    """A central difference along a random direction in x, and in each state, parameter and given value."""
    case, rng = widened(case), np.random.default_rng(5)
    weights = named(case.dy, case.dstate)
    inputs = {f"dw.{name}": view for name, view in case.w.items()} | {"dx": case.x}
    parts = [part for part in case.state or () if part is not None]
    inputs |= zip(named(dstate=case.state), parts, strict=True)
    inputs |= {f"dgiven.{name}": value for name, value in case.options.get("given", {}).items()}
    for name, array in inputs.items():
        start, direction, losses = array.copy(), rng.standard_normal(array.shape), []
        for sign in (1, -1):
            array[...] = start + sign * step * direction
            outputs = PlainLoop(case, training=True, held=first.held).outputs
            losses.append(sum(np.vdot(outputs[key], weight) for key, weight in weights.items()))
        array[...] = start
        slope = (losses[0] - losses[1]) / (2 * step)
        assert gradients[name].shape == array.shape, name
        assert np.vdot(gradients[name], direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), name
