"""A case as loops over members, layers, directions and steps of the padded batch."""

import numpy as np

import cuprnn
from cuprnn._compiler.nesting import nested_like
from cuprnn._compiler.step import DROPOUT, FIRST_ZONEOUT, RECURRENT_DROPOUT
from cuprnn._core.state import as_state
from cuprnn._layout import key
from cuprnn._steps import given_of, parameters_of, state_names, state_shapes
from cuprnn.backends import noise
from tests.oracle import by_hand, by_step
from tests.support import named

_MERGES = {"concat": lambda *ys: np.concatenate(ys, -1), "sum": np.add, "mul": np.multiply}
_MERGES["mean"] = lambda a, b: (a + b) / 2


def _by_row(flags, yes, no):
    """`flags` are (B, 1)."""
    return np.where(flags.reshape(-1, *[1] * (max(np.ndim(yes), np.ndim(no)) - 1)), yes, no)


class PlainLoop:
    """Attributes:
    outputs: y and the final state, as `support.named` gives them.
    traced: Each state and tap, as `cuprnn.trace` gives them.
    held: What went through `stop_gradient`. A run that is given these holds them fixed.
    """

    def __init__(self, case, training, held=()):
        self.case, self.spec, self.held = case, case.w.spec, []
        self._given = iter(held)
        with np.errstate(all="ignore"):
            self.models = [_Model(self, member, training) for member in range(self.spec.ensemble or 1)]
        ys = [*map(self.stacked, zip(*(model.outputs for model in self.models), strict=True))]
        finals = [*map(self.stacked, zip(*(model.final for model in self.models), strict=True))]
        self.outputs = named(ys if isinstance(case.dy, list) else ys[0], as_state(self.spec, finals))
        self.traced = {
            name: self.stacked([m.traced[name] for m in self.models]) for name in self.models[0].traced
        }

    def gradients(self):
        """A built-in cell's, as `support.named` gives them."""
        dws, dxs, dstates = zip(*(model.backward() for model in self.models), strict=True)
        dxs = list(map(self.swapped, dxs))
        dw = cuprnn.Weights(self.spec, np.concatenate([dw.flat for dw in dws]))
        dstate = as_state(self.spec, [*map(self.stacked, zip(*dstates, strict=True))])
        return named(dw=dw, dx=sum(dxs) if self.case.x.ndim == 3 else np.stack(dxs), dstate=dstate)

    def hold(self, value):
        self.held.append(next(self._given, value.copy()))
        return self.held[-1]

    def stacked(self, members):
        return np.stack(members) if self.spec.ensemble else np.asarray(members[0])

    def swapped(self, array, axes=3):
        return array.swapaxes(0, 1) if self.case.options.get("batch_first") and array.ndim == axes else array


class _Model:
    def __init__(self, loop, member, training):
        case, spec = loop.case, loop.spec
        self.loop, self.spec, self.member, self.training, self.options = (
            loop,
            spec,
            member,
            training,
            case.options,
        )
        self.w = case.w.member(member) if spec.ensemble else case.w
        x = loop.swapped(self.own(case.x, 3))
        self.steps, self.size = x.shape[:2]
        inside = np.arange(self.steps)[:, None] < np.asarray(
            self.options.get("lengths", [self.steps] * self.size)
        )
        self.live, cuts = self.flags("mask", True) & inside, self.flags("reset", False) & inside
        self.restarts = {False: cuts, True: np.vstack([cuts[1:], np.zeros((1, self.size), bool)])}
        self.fresh = [
            self.w[f"{name}0"].reshape(-1, 1, *shape) if spec.learned_state else 0
            for name, shape in zip(state_names(spec), state_shapes(spec), strict=True)
        ]
        self.given = {}
        for name, shape in given_of(spec).items():
            value = np.asarray(self.options["given"][name])
            self.given[name] = np.broadcast_to(value, (self.size, *value.shape[value.ndim - len(shape) :]))
        self.final = self.states(case.state, self.fresh)
        self.traced, self.layers = {}, []
        for layer in range(spec.num_layers):
            kept = self.between_layers(layer - 1, x.shape[-1]) if layer else 1
            runs = [_Direction(self, layer, direction, x * kept) for direction in range(spec.directions)]
            x = _MERGES[spec.layer_merge(layer)](*(run.y for run in runs))
            self.layers.append((kept, runs))
        self.tops = self.final[0][-spec.directions :]
        merge, output = _MERGES[spec.layer_merge(layer)], self.options.get("output", "all")
        if output == "last":
            self.outputs = [merge(*self.tops)]
        else:
            names = state_names(spec)[:1] if output == "all" else output
            tops = [self.traced[name][-spec.directions :] for name in names]
            stacks = spec.bidirectional and spec.layer_merge(layer) == "concat"  # a scalar's directions
            merged = [np.stack(each, -1) if stacks and each[0].ndim == 2 else merge(*each) for each in tops]
            self.outputs = [loop.swapped(each, each.ndim) for each in merged]

    def backward(self):
        case, spec = self.loop.case, self.spec
        self.dw, dstates = cuprnn.Weights.zeros(self.w.spec, dtype=float), self.states(case.dstate, [0, 0])
        dy = self.loop.swapped(case.dy[self.member] if spec.ensemble else case.dy)
        if self.options.get("output") == "last":
            dstates[0][-spec.directions :] += self.unmerged(dy, spec.num_layers - 1, self.tops)
            dy = np.zeros((self.steps, *dy.shape))
        for layer, (kept, runs) in reversed(list(enumerate(self.layers))):
            shares = self.unmerged(dy, layer, [run.y for run in runs])
            dy = sum(run.backward(share, dstates) for run, share in zip(runs, shares, strict=True)) * kept
        for index, name in enumerate(state_names(spec) if spec.learned_state else ()):
            if case.state is None or case.state[index] is None:
                self.dw[f"{name}0"] += dstates[index].sum(axis=1, keepdims=True)
        return self.dw, dy, dstates

    def unmerged(self, dy, layer, ys):
        merge = self.spec.layer_merge(layer)
        if merge == "concat":
            return np.split(dy, len(ys), axis=-1)
        return [dy * {"sum": 1, "mean": 0.5, "mul": other}[merge] for other in ys[::-1]]

    def own(self, array, axes):
        return array[self.member] if array.ndim > axes else array

    def flags(self, name, default):
        flags = self.options.get(name)
        return default if flags is None else self.loop.swapped(self.own(flags, 2), 2)

    def states(self, given, defaults):
        depth = self.spec.num_layers * self.spec.directions
        return [
            np.zeros((depth, self.size, *shape))
            + (default if part is None else self.own(part, 2 + len(shape)))
            for shape, part, default in zip(
                state_shapes(self.spec), given or [None] * 9, defaults, strict=False
            )
        ]

    def words(self, layer, direction, t, purpose, width):
        stream = noise.stream_of(
            noise.member_key(self.options["seed"], self.member), layer, direction, purpose
        )
        t = 0 if purpose == RECURRENT_DROPOUT else t + self.options.get("first_step", 0)
        return noise.words(stream, np.full(self.size, t), np.arange(self.size), width)

    def dropped(self, option, *which):
        """The factors of a kind of dropout, or `None` without it."""
        if rate := self.training and self.options.get(option):
            return (self.words(*which) >= noise.threshold(rate)) / (1 - rate)
        return None

    def between_layers(self, layer, width):
        factors = [self.dropped("dropout", layer, 0, t, DROPOUT, width) for t in range(self.steps)]
        return 1 if factors[0] is None else np.stack(factors)


class _Direction:
    def __init__(self, model, layer, direction, x):
        spec = model.spec
        self.model, self.place, self.index = model, (layer, direction), layer * spec.directions + direction
        self.names = {kind: key(kind, layer, direction) for kind in parameters_of(spec, layer)}
        self.w = {kind: model.w[name] for kind, name in self.names.items()}
        self.cell = by_hand.make_cell(spec, self.w) if isinstance(spec.cell, str) else None
        self.kept = model.dropped("recurrent_dropout", *self.place, 0, RECURRENT_DROPOUT, spec.state_size)
        self.x, self.tape, shown = x, [], {}
        backwards, states = bool(spec.reverse or direction), [part[self.index] for part in model.final]
        fresh = [part[self.index] if spec.learned_state else 0 for part in model.fresh]
        for t in range(model.steps)[:: -1 if backwards else 1]:
            live, restart = model.live[t, :, None], model.restarts[backwards][t, :, None]
            old = [_by_row(restart, *pair) for pair in zip(fresh, states, strict=True)]
            new, taps, backward = self.step(t, old)
            stays = self.zoneout(t, old)
            new = [share * a + (1 - share) * b for share, a, b in zip(stays, old, new, strict=True)]
            states = [_by_row(live, *pair) for pair in zip(new, old, strict=True)]
            for name, value in (dict(zip(state_names(spec), new, strict=True)) | taps).items():
                shown.setdefault(name, np.zeros((len(x), *value.shape)))[t] = _by_row(live, value, 0)
            self.tape.append((t, live, restart, stays, backward))
        for part, state in zip(model.final, states, strict=True):
            part[self.index] = state
        for name, values in shown.items():
            model.traced.setdefault(name, []).append(values)
        self.y = shown[state_names(spec)[0]]

    def step(self, t, old):
        if self.cell:
            new, gates, backward = self.cell.whole_step(self.x[t], old, 1 if self.kept is None else self.kept)
            return new, {"gates": gates}, backward

        def words(purpose, width):
            return self.model.words(*self.place, t, purpose, width)

        model = self.model
        w = nested_like(model.spec.cell.parameters(self.x.shape[-1], model.spec.hidden_size), self.w)
        arguments = w, self.x[t], old, self.kept, words, model.loop.hold, model.given
        return *by_step.step(model.spec.cell, *arguments), None

    def zoneout(self, t, old):
        """How much of each old state stays. In these tests, the step reads all but a state called y."""
        model, rate = self.model, self.model.options.get("zoneout", 0)
        shares = [rate] * len(old)
        for index, state in enumerate(old if rate and model.training else ()):
            words = model.words(*self.place, t, FIRST_ZONEOUT + index, state[0].size).reshape(state.shape)
            shares[index] = words < noise.threshold(rate)
        return [(name != "y") * share for name, share in zip(state_names(model.spec), shares, strict=True)]

    def backward(self, dy, dstates):
        model, dx, d = self.model, np.zeros_like(self.x), [part[self.index] for part in dstates]
        for t, live, restart, stays, backward in reversed(self.tape):
            dnew = [live * d[0] + live * dy[t], *(live * part for part in d[1:])]
            dx[t], dold = backward([(1 - share) * part for share, part in zip(stays, dnew, strict=True)])
            d = [~live * a + share * b + c for a, share, b, c in zip(d, stays, dnew, dold, strict=True)]
            for name, part in zip(state_names(model.spec) * model.spec.learned_state, d, strict=False):
                model.dw[f"{name}0"][self.index] += (restart * part).sum(axis=0)
            d = [~restart * part for part in d]
        for part, gradient in zip(dstates, d, strict=True):
            part[self.index] = gradient
        for kind, name in self.names.items():
            model.dw[name] = self.cell.gradients[kind]
        return dx
