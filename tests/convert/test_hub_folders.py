"""Weights beside their configuration: a model hub's folders, their shards, and NeMo's archives."""

import gzip
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert.archive_writers import tar_bytes, write_folder, zip_bytes

pytest_plugins = ["tests.convert.model_file"]

W = cuprnn.init("gru", 3, 5, num_layers=2, seed=0)
ARRAYS = {f"rnn.{name}": np.array(array) for name, array in W.items()} | {"head": np.ones(5, "float32")}
AROUND = {"config.json": b"{}", "README.md": b"", "training_args.bin": b"", "logs/events": b""}


def sharded(stem, kind, dumps):
    """Each layer of the stack lies in another file."""
    places = {name: f"{stem}-0000{1 + name.endswith('l1')}-of-00002.{kind}" for name in ARRAYS}
    files = {file: dumps({n: a for n, a in ARRAYS.items() if places[n] == file}) for file in places.values()}
    return files | {f"{stem}.{kind}.index.json": json.dumps({"weight_map": places}).encode()}


SHARDED = sharded("model", "safetensors", safetensors.numpy.save)
INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00002.safetensors"
FOLDERS = {
    "safetensors": AROUND | {"model.safetensors": safetensors.numpy.save(ARRAYS), "pytorch_model.bin": b""},
    "pytorch": AROUND | {"pytorch_model.bin": pickle.dumps(ARRAYS)},
    "another name": {"config.yaml": b"", "vocab.json": b"", "best.pth": pickle.dumps(ARRAYS)},
    "sharded safetensors": AROUND | SHARDED,
    "sharded pytorch": AROUND | sharded("pytorch_model", "bin", pickle.dumps),
    "nemo": {"model_config.yaml": b"", "a_tokenizer.model": b"", "model_weights.ckpt": pickle.dumps(ARRAYS)},
}


def assert_whole(path):
    np.testing.assert_array_equal(cuprnn.load(path).flat, W.flat)
    assert list(tensors(path)) == ["head"]


@pytest.mark.parametrize("kind", FOLDERS)
def test_as_a_folder_and_in_an_archive(tmp_path, as_file, kind):
    assert_whole(write_folder(tmp_path / "folder", FOLDERS[kind]))
    assert_whole(as_file(zip_bytes(FOLDERS[kind], "folder/")))
    assert_whole(as_file(gzip.compress(tar_bytes(FOLDERS[kind], "./"))))


def test_a_tar_archive_that_is_cut_gives_the_right_weights_or_an_error(as_file):
    """Without its second member, the archive would pass for one of the first member's weights."""
    older = pickle.dumps({name: 0 * array for name, array in ARRAYS.items()})
    whole = tar_bytes({"pytorch_model.bin": older, "model.safetensors": safetensors.numpy.save(ARRAYS)})
    end, second = -(-len(whole.rstrip(b"\0")) // 512) * 512 + 512, whole.index(b"model.safetensors")
    assert_whole(as_file(whole[:end]))
    for data in (
        *(whole[:size] for size in range(128, end, 128)),
        whole[:second] + b"M" + whole[second + 1 :],
    ):
        with pytest.raises(FileError):
            cuprnn.load(as_file(data))


def test_a_shard_stands_for_the_whole_model(tmp_path):
    assert_whole(write_folder(tmp_path, SHARDED) / SHARD)
    (tmp_path / INDEX).unlink()
    with pytest.raises(FileError, match=f"needs {INDEX}"):
        cuprnn.load(tmp_path / SHARD)


def test_links_lead_only_to_the_blobs_of_a_hubs_cache(tmp_path):
    for store in ("blobs", "elsewhere"):
        write_folder(tmp_path / store, SHARDED)
        (tmp_path / "snapshots" / store).mkdir(parents=True)
        for name in SHARDED:
            (tmp_path / "snapshots" / store / name).symlink_to(f"../../{store}/{name}")
    assert_whole(tmp_path / "snapshots" / "blobs")
    with pytest.raises(FileError, match="outside its folder"):
        cuprnn.load(tmp_path / "snapshots" / "elsewhere")


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"head": f"../{SHARD}"}, "outside its folder"),
        ({"head": "absent.safetensors"}, "missing"),
        ({"tail": SHARD}, "lacks it"),
        ({"head": INDEX}, "a shard must be"),
        ({str(n): str(n) for n in range(501)}, "limit of 500"),
    ],
)
def test_a_bad_index(tmp_path, places, cause):
    with pytest.raises(FileError, match=cause):
        cuprnn.load(write_folder(tmp_path, SHARDED | {INDEX: json.dumps({"weight_map": places}).encode()}))


def test_mutated_files(tmp_path, survives_mutation):
    folder = write_folder(tmp_path / "folder", SHARDED)
    survives_mutation(tar_bytes(FOLDERS["nemo"]), count=40)
    survives_mutation(SHARDED[SHARD], count=40, wrap=lambda data: tar_bytes(SHARDED | {SHARD: data}))
    survives_mutation(SHARDED[INDEX], count=40, file=folder / INDEX, path=folder)


@pytest.mark.parametrize("given", ["", "100", "100/default", "100/default/_METADATA", "100/default/d/0a"])
def test_orbax_is_named(tmp_path, given):
    step = {"_CHECKPOINT_METADATA": b"{}", "default/_METADATA": b"{}", "default/d/0a": b"\x0c\xdb\x20\xde"}
    write_folder(tmp_path, {f"{n}/{name}": data for n in (100, 200) for name, data in step.items()})
    with pytest.raises(FileError, match="an Orbax checkpoint"):
        cuprnn.inspect(tmp_path / given)
