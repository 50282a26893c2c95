"""`Stream`: inference one step at a time, with the state kept on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cuprnn import _arrays, backends, functional
from cuprnn._arrays import Array
from cuprnn._call import Call, Options
from cuprnn._errors import Unsupported
from cuprnn._state import State, checked_array, checked_state, with_learned
from cuprnn.packing._packed import host_integers
from cuprnn.spec import Spec, check_choice, check_flag, check_integer, check_rate
from cuprnn.weights import Weights


class Stream:
    """Step-by-step inference for live input: `y_t = stream(x_t)`.

    Args:
        w: Weights that run forward in time. The stream keeps a snapshot: later changes do not reach it.
        batch_size: B, the number of sequences that advance together.
        state: Where to start, as for `cuprnn.infer`. `None` is the learned state if there is one, else zeros.
        zoneout: The rate that the weights were trained with. It acts by its expectation.
        tf32: As for `cuprnn.infer`.
        backend: `"auto"`; `"stepper"`, the GPU kernel that runs the whole stack in one launch; or a
            back end to run `cuprnn.step` on.

    Attributes:
        backend: What runs a step: `"stepper"`, `"fused"`, `"cudnn"` or `"reference"`.

    Raises:
        Unsupported: The named back end cannot run this.
    """

    def __init__(
        self,
        w: Weights,
        batch_size: int = 1,
        *,
        state: Any = None,
        zoneout: float = 0.0,
        tf32: bool = False,
        backend: str = "auto",
    ) -> None:
        if not isinstance(w, Weights):
            raise TypeError(f"w must be cuprnn.Weights, such as a layer's .weights; got {type(w).__name__}")
        if w.spec.bidirectional or w.spec.reverse:
            raise ValueError("a Stream runs forward in time, but w is bidirectional or reversed; use infer")
        check_choice("backend", backend, ("auto", "stepper", *backends.NAMES))
        self._options: dict[str, Any] = {
            "zoneout": check_rate("zoneout", zoneout),
            "tf32": check_flag("tf32", tf32),
            "backend": backend,
        }
        self._shape = check_integer("batch_size", batch_size, 1), w.spec.input_size
        self._w, self._dtype = w.copy(), w.dtype
        self._stepper: Callable[[Array], Array] | None = None
        self._direct_type: Any = None  # the arrays that may go straight to the stepper
        with _arrays.on_device(w.device):
            self._state = self._empty_state()
            self.state = state
            self.backend = self._choose(backend)

    def step(self, x_t: Array) -> Array:
        """Advance by x_t, (B, I), and return a fresh y_t. Calling the stream does the same."""
        # A step takes microseconds, so input that is just right skips everything else.
        if (
            type(x_t) is self._direct_type
            and x_t.shape == self._shape
            and x_t.dtype == self._dtype
            and x_t.flags.c_contiguous
            and x_t.data.device_id == self._gpu == self._current_gpu()
        ):
            return self._stepper(x_t)  # type: ignore[misc]
        return self._checked_step(x_t)

    __call__ = step

    @property
    def spec(self) -> Spec:
        """The function that the stream computes."""
        return self._w.spec

    @property
    def batch_size(self) -> int:
        """B."""
        return self._shape[0]

    @property
    def state(self) -> State:
        """A copy of the current state. Assigning a state copies it in."""
        h, c = self._state
        with _arrays.on_device(self._w.device):
            return State(h.copy(), None if c is None else c.copy())

    @state.setter
    def state(self, state: Any) -> None:
        self._write(checked_state(state, "state", self._w, self.batch_size))

    def reset(self, rows: Any = None) -> None:
        """Start sequences afresh, from the learned state if there is one, else zeros.

        Args:
            rows: An index, a list of them, or (B,) bool flags, which may be on the GPU. `None` is all.
        """
        self._write(State(None), None if rows is None else self._flags(rows))

    def __repr__(self) -> str:
        return f"Stream({self._w}, batch_size={self.batch_size}, backend={self.backend!r})"

    def __getstate__(self) -> dict[str, Any]:
        state = [None if part is None else _arrays.to_host(part) for part in self._state]
        return {"w": self._w, "batch_size": self.batch_size, "state": state, **self._options}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        device = fields["w"].device
        state = [None if part is None else _arrays.to_device(part, device) for part in fields["state"]]
        fields = fields | {"state": state}
        Stream.__init__(self, **fields)

    def _empty_state(self) -> State:
        spec, xp = self.spec, _arrays.namespace(self._w.flat)
        leading = spec.num_layers, self.batch_size
        h = xp.empty((*leading, spec.state_size), self._dtype)
        if spec.cell != "lstm":
            return State(h)
        return State(h, xp.empty((*leading, spec.hidden_size), _arrays.accumulator(self._dtype)))

    def _choose(self, wanted: str) -> str:
        if wanted in ("auto", "stepper"):
            reason = self._start_stepper()
            if reason is None:
                return "stepper"
            if wanted == "stepper":
                raise Unsupported(f"backend='stepper' cannot run this: {reason}. Use backend='auto'")
        x = _arrays.namespace(self._w.flat).zeros((1, *self._shape), self._dtype)
        call = Call("infer", self._w, x, self._state, Options(**self._options))
        return backends.choose(call.problem(), wanted)

    def _start_stepper(self) -> str | None:
        """Set up the one-launch kernel, or say why it cannot run."""
        if self._w.device == "cpu":
            return "it needs a GPU, and the weights are on the CPU"
        if self._options["zoneout"]:
            return "it has no zoneout"
        from cuprnn.backends.fused import stepper

        reason: str | None = stepper.refusal(self._w, self.batch_size)
        if reason is None:
            cupy = _arrays.cupy()
            self._stepper, self._direct_type = stepper.Stepper(self._w, *self._state), cupy.ndarray
            self._gpu, self._current_gpu = self._w.flat.data.device_id, cupy.cuda.runtime.getDevice
        return reason

    def _checked_step(self, x_t: Any) -> Array:
        x_t = checked_array(x_t, "x_t", self._w, self._dtype)
        if x_t.shape != self._shape:
            hint = "; pass x_t[None]" if (1, *x_t.shape) == self._shape else ""
            raise ValueError(f"x_t must be (batch_size, input_size) = {self._shape}; got {x_t.shape}{hint}")
        with _arrays.on_device(self._w.device):
            if self._stepper is not None:
                return self._stepper(_arrays.cupy().ascontiguousarray(x_t))
            y_t, state = functional.step(self._w, x_t, self._state, **self._options)
            self._write(state)
            return y_t

    def _write(self, state: State, flags: Array | None = None) -> None:
        """Copy a checked state into the flagged rows. In place, since the stepper holds these arrays."""
        xp = _arrays.namespace(self._w.flat)
        with _arrays.on_device(self._w.device):
            for target, part in zip(self._state, with_learned(state, self._w), strict=True):
                if target is not None:
                    new = xp.zeros((), target.dtype) if part is None else part.astype(target.dtype)
                    target[...] = new if flags is None else xp.where(flags[:, None], new, target)

    def _flags(self, rows: Any) -> Array:
        """`rows` as (B,) bool beside the weights."""
        size = self.batch_size
        is_array = hasattr(rows, "__dlpack_device__") and not isinstance(rows, np.generic)
        rows = (_arrays.as_array(rows, "rows") if is_array else np.asarray(rows)).reshape(-1)
        if rows.dtype != bool:
            indices = host_integers(rows, "rows")
            if ((indices < -size) | (indices >= size)).any():
                raise ValueError(f"rows must be indices below batch_size = {size}; got {indices.tolist()}")
            rows = np.isin(np.arange(size), indices % size)
        if rows.shape != (size,):
            raise ValueError(f"rows as flags must be (batch_size,) = ({size},); got {rows.shape}")
        return _arrays.to_device(rows, self._w.device)
