"""The real Keras, for the tests that import this. They skip without it."""

import os

import numpy as np
import pytest

os.environ.setdefault("KERAS_BACKEND", "torch")
pytest.importorskip(os.environ["KERAS_BACKEND"])
keras = pytest.importorskip("keras")
layers = keras.layers

X = np.random.default_rng(0).normal(0, 2, (2, 5, 3)).astype("float32")
ALL = {"return_sequences": True}


class Doubler(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(shape[-1],), name="gain")

    def call(self, x):
        return 2 * self.gain * x


def randomised(model):
    rng = np.random.default_rng(1)
    model.set_weights([rng.uniform(-0.6, 0.6, array.shape) for array in model.get_weights()])
    return model


def output_of(layer, x=X):
    return keras.ops.convert_to_numpy(layer(x))


def assert_agree(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def saved(model, path):
    model.save_weights(path) if path.name.endswith(".weights.h5") else model.save(path)
    return path
