"""TensorFlow Lite models, written without TensorFlow."""

import numpy as np
import pytest

tflite = pytest.importorskip("tflite")
flatbuffers = pytest.importorskip("flatbuffers")

TYPES = {"float32": 0, "float16": 1, "int32": 2, "bool": 6, "int8": 9}


class Subgraph:
    """Tensors are numbers. An operator takes those, arrays, and `None` for an input that is left out."""

    def __init__(self):
        self.tensors, self.operators, self.inputs, self.outputs = [], [], [], []

    def tensor(self, value=None, shape=(), dtype="float32", scale=None, is_variable=False):
        shape, dtype = (shape, dtype) if value is None else (value.shape, value.dtype.name)
        self.tensors.append((value, shape, dtype, scale, is_variable))
        return len(self.tensors) - 1

    def input(self, *shape, dtype="float32"):
        self.inputs.append(self.tensor(shape=shape, dtype=dtype))
        return self.inputs[-1]

    def add(self, kind, *args, count=1, options=None, dtype="float32", shape=(), **fields):
        inputs = [-1 if a is None else a if isinstance(a, int) else self.tensor(np.asarray(a)) for a in args]
        outputs = [self.tensor(shape=shape, dtype=dtype) for _ in range(count)]
        self.operators.append((kind, inputs, outputs, options, fields))
        return outputs[0] if count == 1 else outputs


def dumps(*subgraphs):
    builder, buffers = flatbuffers.Builder(), []
    kinds = sorted({operator[0] for subgraph in subgraphs for operator in subgraph.operators})

    def table(kind, **fields):
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(builder, value)
        return getattr(tflite, f"{kind}End")(builder)

    def tables(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def vector(values, dtype="int32"):
        return builder.CreateNumpyVector(np.array(values, dtype).ravel())

    def tensor(number, value, shape, dtype, scale, is_variable):
        fields = {"Name": builder.CreateString(f"t{number}"), "Shape": vector(shape), "Type": TYPES[dtype]}
        if value is not None:
            fields["Buffer"] = len(buffers)
            buffers.append(table("Buffer", Data=builder.CreateByteVector(value.tobytes())))
        if scale is not None:
            points = vector(np.zeros_like(scale), "int64")
            fields["Quantization"] = table(
                "QuantizationParameters", Scale=vector(scale, "float32"), ZeroPoint=points
            )
        return table("Tensor", IsVariable=is_variable, **fields)

    def operator(kind, inputs, outputs, options, fields):
        own = {"OpcodeIndex": kinds.index(kind), "Inputs": vector(inputs), "Outputs": vector(outputs)}
        if options:
            own["BuiltinOptions"] = table(f"{options}Options", **fields)
            own["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, f"{options}Options")
        return table("Operator", **own)

    buffers.append(table("Buffer"))
    built = [
        table(
            "SubGraph",
            Tensors=tables([tensor(number, *each) for number, each in enumerate(subgraph.tensors)]),
            Operators=tables([operator(*each) for each in subgraph.operators]),
            Inputs=vector(subgraph.inputs),
            Outputs=vector(subgraph.outputs),
        )
        for subgraph in subgraphs
    ]
    numbers = [getattr(tflite.BuiltinOperator, kind) for kind in kinds]
    codes = [table("OperatorCode", DeprecatedBuiltinCode=min(n, 127), BuiltinCode=n) for n in numbers]
    model = table(
        "Model", Version=3, OperatorCodes=tables(codes), Subgraphs=tables(built), Buffers=tables(buffers)
    )
    builder.Finish(model, b"TFL3")
    return bytes(builder.Output())
