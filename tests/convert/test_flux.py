import functools
import io
import warnings

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert import equations
from tests.convert.equations import CANDIDATE, assert_computes, draw
from tests.convert.julia_writers import Dict, Struct, as_bson, as_jld2, function
from tests.support import dtype_of

pytest_plugins = ["tests.convert.model_file"]

GATES = {"RNN": 1, "LSTM": 4, "GRU": 3, "GRUv3": 3}
KINDS = [(kind, version) for version in (11, 14, 16) for kind in GATES if (kind, version) != ("GRUv3", 11)]
WRITERS = {"bson": as_bson, "jld2": as_jld2, "new jld2": functools.partial(as_jld2, lists_all_fields=True)}
DENSE = draw(weight=(2, 4), bias=2)

each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def fields_of(kind, version, dtype="float32"):
    """A cell's arrays in Flux 0.`version`, in their order."""
    rows = 4 * GATES[kind]
    shapes = {"Wi": (rows, 3), "Wh": (8 if (kind, version) == ("GRUv3", 14) else rows, 4)}
    shapes["bias" if version == 16 and "GRU" not in kind else "b"] = rows
    if kind == "GRUv3":
        shapes[CANDIDATE] = (4, 4)
    states = dict.fromkeys("hc" if kind == "LSTM" else "h", (4, 1) if version == 14 else 4)
    fields = draw(0, dtype, **shapes, **(states if version < 16 else {}))
    if version == 14:
        fields["state0"] = (fields.pop("h"), fields.pop("c")) if kind == "LSTM" else fields.pop("h")
    return fields


def layer_of(kind, version, fields, activation="tanh", module="Flux"):
    own = {"σ": function(activation)} if kind == "RNN" else {}
    cell = Struct(f"{module}.{kind}Cell", own | fields, mutable=version == 11)
    if version == 16:
        return Struct(f"Flux.{kind}", {"cell": cell})
    left = draw(1, init=4, state=(4, 2)) if version == 11 else draw(1, state=(4, 2))
    return Struct("Flux.Recur", {"cell": cell} | left, mutable=True)


def chain(*layers):
    return {"model": Struct("Flux.Chain", {"layers": layers})}


@each_writer
@pytest.mark.parametrize(("kind", "version"), KINDS)
def test_models_compute_what_flux_does(kind, version, write, as_file):
    fields, dense = fields_of(kind, version), Struct("Flux.Dense", DENSE | {"σ": function("identity")})
    path = as_file(write(chain(layer_of(kind, version, fields, "relu"), dense)))
    assert not cuprnn.inspect(path)[0].assumed
    w = cuprnn.load(path, "model.layers.1")
    assert w.spec.learned_state == (version < 16)
    assert_computes(w, lambda x: equations.flux(fields, x, equations.relu))
    np.testing.assert_equal(tensors(path), {f"model.layers.2.{name}": array for name, array in DENSE.items()})


@pytest.mark.parametrize("write", [as_bson, as_jld2])
@pytest.mark.parametrize(("kind", "version"), KINDS[3:])
def test_a_state_does_not_record_the_activation(kind, version, write, as_file):
    fields = fields_of(kind, version)
    path = as_file(write({"state": {"layers": ({"cell": ({"σ": ()} if kind == "RNN" else {}) | fields},)}}))
    assert list(cuprnn.inspect(path)[0].assumed) == ["activation"] * (kind == "RNN")
    w = cuprnn.load(path, **{"activation": "relu"} if kind == "RNN" else {})
    assert_computes(w, lambda x: equations.flux(fields, x, equations.relu))


@pytest.mark.parametrize(("kind", "version"), KINDS[:-1])
def test_a_bare_list_of_parameters_is_read_as_a_guess(kind, version, as_file):
    fields = fields_of(kind, version)
    arrays = [a for value in fields.values() for a in (value if isinstance(value, tuple) else [value])]
    path = as_file(as_bson({"weights": [*DENSE.values(), *arrays, *DENSE.values()]}))
    (info,) = cuprnn.inspect(path)
    assert "cell" in info.assumed
    assert_computes(cuprnn.load(path, "weights.3", cell=info.spec.cell), lambda x: equations.flux(fields, x))
    assert len(tensors(path)) == 4


@each_writer
def test_cells_are_found_once_in_anyones_containers(write, as_file):
    fields = fields_of("GRU", 14)
    layer = layer_of("GRU", 14, fields)
    own = Struct("Main.Model", {"rate": 0.1, "layers": [layer, layer]})
    path = as_file(write({"all": Dict(best=own)}))
    assert [info.name for info in cuprnn.inspect(path)] == [
        "all.best.2.1" if write is as_bson else "all.best.layers.1"
    ]
    assert_computes(cuprnn.load(path), lambda x: equations.flux(fields, x))


@each_writer
def test_an_optimisers_state_holds_no_layers(write, as_file):
    fields = fields_of("LSTM", 16)
    leaves = {name: Struct("Optimisers.Leaf", {"state": (0 * a, 0 * a)}) for name, a in fields.items()}
    saved = chain(layer_of("LSTM", 16, fields)) | {"new": {"cell": leaves}, "old": list(fields.values())}
    with warnings.catch_warnings(action="error"):
        assert [info.name for info in cuprnn.inspect(as_file(write(saved)))] == ["model.layers.1"]


@each_writer
def test_a_bias_may_be_false(write, as_file):
    fields = fields_of("LSTM", 16) | {"bias": False}
    w = cuprnn.load(as_file(write(chain(layer_of("LSTM", 16, fields)))))
    assert w.spec.bias == "none"
    assert_computes(w, lambda x: equations.flux(fields, x))


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        (as_bson, "bfloat16"),
        (as_bson, "float64"),
        (functools.partial(as_jld2, compression="gzip"), "float16"),
    ],
)
def test_the_files_type_is_kept(write, dtype, as_file):
    fields = fields_of("GRU", 16, dtype_of(dtype))
    w = cuprnn.load(as_file(write(chain(layer_of("GRU", 16, fields)))))
    assert (w.dtype.name, w["weight_ih_l0"].tobytes()) == (dtype, fields["Wi"].tobytes())


@each_writer
def test_tracked_arrays(write, as_file):
    fields = fields_of("LSTM", 11)
    tracked = {
        name: Struct("Tracker.TrackedArray", {"tracker": 0.0, "data": array, "grad": 0 * array})
        for name, array in fields.items()
    }
    w = cuprnn.load(as_file(write(chain(layer_of("LSTM", 11, tracked)))))
    assert_computes(w, lambda x: equations.flux(fields, x))


def test_a_struct_may_hold_itself(as_file):
    fields = fields_of("LSTM", 11)
    ring = Struct("Main.Ring", {"layer": layer_of("LSTM", 11, fields)}, mutable=True)
    ring.fields["next"] = ring
    assert_computes(cuprnn.load(as_file(as_bson({"ring": ring}))), lambda x: equations.flux(fields, x))


@each_writer
def test_what_is_not_known_to_be_fluxs_function_is_refused_or_marked(write, as_file):
    rnn, lstm = fields_of("RNN", 14), fields_of("LSTM", 16)
    layers = (
        layer_of("RNN", 14, rnn, "gelu"),
        layer_of("RNN", 14, rnn | draw(state0=(4, 2))),
        layer_of("LSTM", 16, lstm, module="Main"),
        {"cell": lstm | draw(Wp=(4, 4))},
    )
    path = as_file(write(chain(*layers)))
    for index, cause in enumerate(["activation: it is gelu", "learned_state"]):
        with pytest.raises(cuprnn.Unsupported, match=cause):
            cuprnn.load(path, index)
    with pytest.raises(cuprnn.Unsupported, match="LSTMCell is taken to compute"):
        cuprnn.load(path, 2)
    with pytest.raises((ValueError, cuprnn.Error), match="arrays that Flux's cells lack: Wp"):
        cuprnn.load(path, "model.layers.4")


@each_writer
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (draw(Wi=(12, 3)), "its Wi has 12 rows"),
        (draw(Wh=(12, 4)), r"Wh of model.layers.1 has shape \(12, 4\)"),
        (draw(bias=15), "b of model.layers.1"),
        ({"Wi": Struct("CUDA.CuArray", {"offset": 0.0})}, "moved to the CPU"),
    ],
)
def test_impossible_cells_are_named(change, cause, write, as_file):
    with pytest.raises(cuprnn.Error, match=f"model.bin: .*{cause}"):
        cuprnn.load(as_file(write(chain(layer_of("LSTM", 16, fields_of("LSTM", 16) | change)))))


FLOAT32 = {"tag": "datatype", "name": ["Core", "Float32"], "params": []}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"tag": "backref", "ref": 0}, "shared value 0"),
        ({"tag": "array", "type": FLOAT32, "size": [2**40, 2], "data": bytes(8)}, "has 8 bytes"),
        ({"tag": "array", "type": FLOAT32, "size": [-1], "data": bytes(8)}, "impossible"),
        (functools.reduce(lambda inner, _: [inner], range(150), []), "nest deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_bson_is_named(value, cause, as_file):
    with pytest.raises(FileError, match=f"model.bin: .*{cause}"):
        cuprnn.load(as_file(pytest.importorskip("bson").encode({"model": value})))


@each_writer
def test_truncated_files(write, as_file):
    with pytest.raises(FileError, match=r"model\.bin: .*truncated"):
        cuprnn.load(as_file(write(chain(layer_of("GRU", 16, fields_of("GRU", 16))))[:-40]))


@pytest.mark.timeout(60, method="thread")  # a loop inside HDF5 ignores signals
@pytest.mark.parametrize("header", [bytes(16), b"\x01" + bytes(7) + (2**64 - 16).to_bytes(8, "little")])
def test_a_heap_that_would_hang_hdf5_is_refused(header, as_file):
    data = bytearray(as_jld2(chain(layer_of("GRU", 16, fields_of("GRU", 16)))))
    first = data.index(b"GCOL") + 16
    data[first : first + 16] = header
    with pytest.raises(FileError, match="heap at offset"):
        cuprnn.load(as_file(data))


@pytest.mark.filterwarnings("ignore:.*no recurrent layer")
def test_jld2_stays_inside_its_file(as_file, tmp_path):
    h5py = pytest.importorskip("h5py")
    other = tmp_path / "other.jld2"
    other.write_bytes(as_jld2(chain(layer_of("GRU", 16, fields_of("GRU", 16)))))

    def edited(edit):
        stream = io.BytesIO(as_jld2({"kept": DENSE["bias"]}))
        with h5py.File(stream, "r+") as file:
            edit(file)
        return as_file(stream.getvalue())

    assert (
        cuprnn.inspect(edited(lambda file: file.update(model=h5py.ExternalLink(str(other), "model")))) == []
    )
    with pytest.raises(FileError, match="stored in another file"):
        tensors(edited(lambda file: file.create_dataset("a", (4,), "u1", external=[(str(other), 0, 4)])))
    with pytest.raises(FileError, match="would expand"):
        tensors(edited(lambda file: file.create_dataset("a", (2**40,), "f4", chunks=(1024,))))


@pytest.mark.parametrize(("write", "count"), [(as_bson, 150), (as_jld2, 60)])
def test_mutated_files(write, count, survives_mutation):
    layers = layer_of("RNN", 14, fields_of("RNN", 14)), {"cell": fields_of("GRUv3", 16)}
    survives_mutation(write(chain(*layers)), count)


@pytest.mark.parametrize("file", ["model.bson", "model.jld2", "state.bson", "state.jld2"])
@pytest.mark.parametrize("version", ["014", "016"])
def test_real_files_of_every_kind(version, file, shared):
    pytest.importorskip("bson" if file.endswith("bson") else "h5py")
    folder = shared / f"models/flux_chain_{version}"
    (path,), expected = folder.glob(f"*_{file}"), np.load(folder / "expected.npz")
    y, layers = expected["x"], cuprnn.inspect(path)
    assert [list(info.assumed) for info in layers] == [["activation"] * file.startswith("state"), [], [], []]
    for info in layers:
        y, _ = cuprnn.infer(cuprnn.load(path, info.name, **dict.fromkeys(info.assumed, "tanh")), y)
    np.testing.assert_allclose(y, expected["y"], atol=1e-6)


def square_gru(seed):
    return layer_of("GRU", 16, draw(seed, "float32", Wi=(12, 4), Wh=(12, 4), b=12))


@each_writer
def test_a_chain_opens_whole(write, as_file):
    first, inner = fields_of("LSTM", 16), square_gru(1)
    dropout = Struct("Flux.Dropout", {"active": np.zeros(1, "int8")})
    w = cuprnn.load(as_file(write(chain(layer_of("LSTM", 16, first), dropout, chain(inner)["model"]))))
    assert_computes(w.parts[0], lambda x: equations.flux(first, x))
    assert_computes(w.parts[1], lambda x: equations.flux(inner.fields["cell"].fields, x))


@each_writer
@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (Struct("Flux.Dense", DENSE | {"σ": function("identity")}), "Dense 'model.layers.2' between"),
        (function("relu"), "'model.layers.2' between"),
        (Struct("Flux.SkipConnection", {"layers": square_gru(2)}), "SkipConnection"),
    ],
)
def test_what_lies_between_layers_is_named(middle, cause, write, as_file):
    with pytest.raises(ValueError, match=cause):
        cuprnn.load(as_file(write(chain(square_gru(0), middle, square_gru(1)))), [0, -1])
