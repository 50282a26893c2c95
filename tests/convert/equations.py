"""What Deeplearning4j, Torch7, Flux and TMVA compute, on arrays as each holds them.

These loops share nothing with cuprnn, so they judge its layouts. Each takes x (T, B, I) and gives y.
"""

import numpy as np

import cuprnn

CANDIDATE = "Wh_h\N{COMBINING TILDE}"


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def relu(a):
    return np.maximum(a, 0)


def draw(seed=0, dtype="float64", **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(-0.7, 0.7, shape).astype(dtype) for name, shape in shapes.items()}


def assert_computes(w, function):
    """`w` gives what `function` of x does, to the precision of its type."""
    x = np.random.default_rng(7).standard_normal((6, 2, w.spec.input_size))
    y, _ = cuprnn.infer(w.to(dtype="float64"), x)
    np.testing.assert_allclose(
        y, function(x), rtol=0, atol=1e-12 if w.dtype == "float64" else 1e-6, equal_nan=False
    )


def chained(function, layers):
    def run(x):
        for layer in layers:
            x = function(layer, x)
        return x

    return run


def scan(step, x, size, h=0.0, c=0.0):
    h, c, ys = h + np.zeros((x.shape[1], size)), c + np.zeros((x.shape[1], size)), []
    for x_t in x:
        h, c = step(x_t, h, c)
        ys.append(h)
    return np.stack(ys)


def dl4j(table, x, names="{}", act=np.tanh, gate=sigmoid):
    W, RW, b, gains = (table.get(names.format(name), 0) for name in ("W", "RW", "b", "g"))
    size = len(RW)

    def standardized(a):
        spread = a.std(-1, keepdims=True)
        return (a - a.mean(-1, keepdims=True)) / np.where(spread > 0, spread, 1)

    def simple(x, h, c):
        if names.format("g") not in table:
            return act(x @ W + h @ RW + b), c
        on_input, on_state = np.split(gains, 2, -1)
        return act(standardized(x @ W) * on_input + b + standardized(h @ RW) * on_state), c

    def lstm(x, h, c):
        candidate, forget, output, admit = np.split(x @ W + h @ RW[:, : 4 * size] + b, 4, -1)
        wFF, wOO, wGG = RW[:, 4 * size :].T if RW.shape[1] > 4 * size else (0, 0, 0)
        c = gate(forget + wFF * c) * c + gate(admit + wGG * c) * act(candidate)
        return gate(output + wOO * c) * act(c), c

    return scan(simple if RW.shape[1] == size else lstm, x, size)


def torch_rnn(module, x):
    weight, bias = module["weight"], module["bias"]
    size = len(weight) - x.shape[-1]

    def step(x, h, c):
        a = np.hstack([x, h]) @ weight + bias
        if len(bias) == size:
            return np.tanh(a), c
        i, f, o = np.split(sigmoid(a[:, : 3 * size]), 3, -1)
        c = f * c + i * np.tanh(a[:, 3 * size :])
        return o * np.tanh(c), c

    return scan(step, x, size)


def cudnn_torch(module, x):
    size, directions, mode = int(module["hiddenSize"]), int(module["numDirections"]), module["mode"]
    rows = size * {"CUDNN_LSTM": 4, "CUDNN_GRU": 3}.get(mode, 1)
    matrices, biases = np.split(module["weight"], [-2 * rows * directions * int(module["numLayers"])])

    def one_way(x, W, R, bW, bR):
        def step(x, h, c):
            wx, rh = x @ W.T + bW, h @ R.T + bR
            if mode == "CUDNN_LSTM":
                i, f, g, o = np.split(wx + rh, 4, -1)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                return sigmoid(o) * np.tanh(c), c
            if mode == "CUDNN_GRU":
                r, z = np.split(sigmoid(wx + rh)[:, : 2 * size], 2, -1)
                return (1 - z) * np.tanh(wx[:, 2 * size :] + r * rh[:, 2 * size :]) + z * h, c
            return (relu if mode == "CUDNN_RNN_RELU" else np.tanh)(wx + rh), c

        return scan(step, x, size)

    for layer_biases in biases.reshape(-1, directions, 2, rows):
        ys = []
        for order, (bW, bR) in zip((1, -1), layer_biases, strict=False):
            W, R, matrices = np.split(matrices, [rows * x.shape[-1], rows * (x.shape[-1] + size)])
            ys.append(one_way(x[::order], W.reshape(rows, -1), R.reshape(rows, -1), bW, bR)[::order])
        x = np.concatenate(ys, -1)
    assert matrices.size == 0
    return x


def flux(cell, x, act=np.tanh):
    Wi, Wh, b = cell["Wi"], cell["Wh"], cell.get("b", cell.get("bias"))
    size = Wh.shape[1]
    state = cell.get("state0", [cell[name] for name in ("h", "c") if name in cell])
    state = [part.ravel() for part in (state if isinstance(state, list | tuple) else [state])]

    def step(x, h, c):
        gx, gh = np.split(x @ Wi.T + b, len(Wi) // size, -1), np.split(h @ Wh.T, len(Wh) // size, -1)
        if len(gx) == 1:
            return act(gx[0] + gh[0]), c
        first, second = sigmoid(gx[0] + gh[0]), sigmoid(gx[1] + gh[1])
        if len(gx) == 4:
            c = second * c + first * np.tanh(gx[2] + gh[2])
            return sigmoid(gx[3] + gh[3]) * np.tanh(c), c
        recurrent = (first * h) @ cell[CANDIDATE].T if CANDIDATE in cell else first * gh[2]
        return (1 - second) * np.tanh(gx[2] + recurrent) + second * h, c

    return scan(step, x, size, *state)


def tmva(layer, x):
    weights = [array for tag, array in layer.items() if tag.endswith("Weights")]
    biases = [array.ravel() for tag, array in layer.items() if tag.endswith("Biases")]
    W, R = weights[: len(biases)], weights[len(biases) :]

    def step(x, h, c):
        a = [x @ w.T + h @ r.T + b for w, r, b in zip(W, R, biases, strict=True)]
        if len(a) == 1:
            return np.tanh(a[0]), c
        if len(a) == 4:
            c = sigmoid(a[1]) * c + sigmoid(a[0]) * np.tanh(a[2])
            return sigmoid(a[3]) * np.tanh(c), c
        r, z = sigmoid(a[0]), sigmoid(a[1])
        recurrent = r * (h @ R[2].T) if layer.get("ResetGateAfter") else (r * h) @ R[2].T
        return z * h + (1 - z) * np.tanh(x @ W[2].T + recurrent + biases[2]), c

    return scan(step, x, len(biases[0]))


def keras(arrays, x, act=np.tanh, gate=sigmoid):
    """An LSTM, a GRU of either reset, or a SimpleRNN, by the shapes of its three arrays."""
    kernel, recurrent, bias = arrays
    size = len(recurrent)

    def step(x_t, h, c):
        if recurrent.shape[1] == size:
            return act(x_t @ kernel + h @ recurrent + bias), c
        if recurrent.shape[1] == 4 * size:
            i, f, g, o = np.split(x_t @ kernel + h @ recurrent + bias, 4, -1)
            c = gate(f) * c + gate(i) * act(g)
            return gate(o) * act(c), c
        early, late = bias if bias.ndim == 2 else (bias, 0)
        (xz, xr, xn), (hz, hr, hn) = (
            np.split(x_t @ kernel + early, 3, -1),
            np.split(h @ recurrent + late, 3, -1),
        )
        z, r = gate(xz + hz), gate(xr + hr)
        n = act(xn + (r * hn if bias.ndim == 2 else (r * h) @ recurrent[:, 2 * size :]))
        return z * h + (1 - z) * n, c

    return scan(step, x, size)


def keras_both_ways(forward, backward, x):
    return np.concatenate([keras(forward, x), keras(backward, x[::-1])[::-1]], -1)


def keras_arrays(gates, seed=0, inputs=3, size=5, biases=()):
    shapes = {
        "kernel": (inputs, gates * size),
        "recurrent": (size, gates * size),
        "bias": (*biases, gates * size),
    }
    return list(draw(seed, "float32", **shapes).values())
