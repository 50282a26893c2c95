"""Models that are JSON: TensorFlow.js, and those of audio plug-ins."""

import json

from cuprnn.convert._formats.json_models import plugins, tfjs
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import Damaged
from cuprnn.convert._source import Source


def read(source: Source) -> Contents:
    try:
        model = json.loads(source.read_all())
    except RecursionError:
        raise Damaged("its JSON nests too deeply") from None
    except ValueError as error:
        raise Damaged(f"truncated or damaged JSON ({error})") from error
    match model:
        case {"weightsManifest": list()}:
            return tfjs.read(model, source.path.parent)._replace(format="TensorFlow.js")
        case {"architecture": str(), "weights": list()}:
            return plugins.neural_amp_modeler(model)._replace(format="Neural Amp Modeler")
        case {"layers": [{"type": _}, *_]} | {"layers": list(), "in_shape": _}:
            return plugins.rtneural(model)._replace(format="RTNeural")
        case {"class_name": _, "config": _} | {"modelTopology": _}:
            raise Damaged(
                "this is a Keras model's configuration, without its weights; name the file of those"
            )
        case {"weight_map": dict()}:
            raise Damaged(
                "this is the index of a sharded checkpoint; name the shard that it gives for the layer"
            )
    return plugins.state_dict(model)
