"""Keras's files and configurations, written without Keras."""

import io
import json
import zipfile

import numpy as np
import pytest

h5py = pytest.importorskip("h5py")

ROLES = ("kernel:0", "recurrent_kernel:0", "bias:0")


def layer_config(kind, name="rnn", **settings):
    usual = {} if kind.startswith("CuDNN") else {"activation": "tanh", "recurrent_activation": "sigmoid"}
    return {
        "class_name": kind,
        "config": {"name": name, "units": 5, "go_backwards": False} | usual | settings,
    }


def scoped(scope, arrays):
    return {f"{scope}/{role}": array for role, array in zip(ROLES, arrays, strict=False)}


def h5_bytes(layers, version="2.2.4", configs=None):
    """`layers` maps each layer's name to its weights by name."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        root = file if configs is None else file.create_group("model_weights")
        if configs is not None:
            file.attrs["model_config"] = np.bytes_(
                json.dumps({"class_name": "Sequential", "config": configs})
            )
        root.attrs.update(keras_version=np.bytes_(version), layer_names=np.array(list(layers), "S"))
        for name, weights in layers.items():
            root.create_group(name).update(weights)
            root[name].attrs["weight_names"] = np.array(list(weights), "S")
    return buffer.getvalue()


def by_path_bytes(groups, separator="/"):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for path, arrays in groups.items():
            file.create_group(path.replace("/", separator) + "/vars").update(
                {str(index): array for index, array in enumerate(arrays)}
            )
    return buffer.getvalue()


def archive_bytes(weights, config, version="2.13.1"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": version}))
        archive.writestr("config.json", config)
        archive.writestr("model.weights.h5", weights)
    return buffer.getvalue()


def sequential_json(*configs):
    return json.dumps({"class_name": "Sequential", "config": {"layers": configs}}).encode()
