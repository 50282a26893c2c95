"""Models in archives and compressed files, and Stable-Baselines3's zips."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zlib

import numpy as np
import pytest

import cuprnn
from cuprnn.convert import FileError, tensors
from tests.convert.archive_writers import tar_bytes, write_folder, zip_bytes

pytest_plugins = ["tests.convert.model_file"]

W = cuprnn.init("gru", 3, 5, seed=0)
PICKLE = pickle.dumps(dict(W))
WRAPPED = {
    "gzip": gzip.compress(PICKLE),
    "two streams": gzip.compress(PICKLE[:99]) + gzip.compress(PICKLE[99:]),
    "zlib": zlib.compress(PICKLE),
    "bz2": bz2.compress(PICKLE),
    "xz": lzma.compress(PICKLE, preset=0),
    "zip": zip_bytes({"model.pkl": PICKLE, "README.md": b"", ".DS_Store": b""}, "folder/"),
    "tar": tar_bytes({"model.pkl": PICKLE}),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_wrapped_file_gives_the_same_weights_and_survives_mutation(as_file, survives_mutation, wrapper):
    np.testing.assert_array_equal(cuprnn.load(as_file(WRAPPED[wrapper])).flat, W.flat)
    survives_mutation(WRAPPED[wrapper], count=40)


def test_a_file_that_only_has_a_shards_name_is_read_by_its_content(tmp_path):
    write_folder(tmp_path, {"weights.bin": PICKLE, "model.json": b"{}"})
    np.testing.assert_array_equal(cuprnn.load(tmp_path / "weights.bin").flat, W.flat)


def test_a_folder_without_a_main_file_lists_its_own_files(tmp_path):
    with pytest.raises(FileError, match=r"holds best\.pt, logs; name the file"):
        cuprnn.load(write_folder(tmp_path, {"best.pt": PICKLE, "logs/events": b""}))


def stable_baselines3(policy):
    torch = pytest.importorskip("torch")
    torch.save(policy, buffer := io.BytesIO())
    others = dict.fromkeys(
        ["data", "pytorch_variables.pth", "policy.optimizer.pth", "system_info.txt"], b"{}"
    )
    return others | {"policy.pth": buffer.getvalue()}


def test_the_actor_and_the_critic_of_stable_baselines3(as_file, tmp_path, survives_mutation):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    lstms = {"lstm_actor": torch.nn.LSTM(3, 4, 2), "lstm_critic": torch.nn.LSTM(3, 4, 2)}
    files = stable_baselines3(torch.nn.ModuleDict(lstms | {"action_net": torch.nn.Linear(4, 2)}).state_dict())
    x = torch.randn(5, 2, 3)
    for path in (as_file(zip_bytes(files)), write_folder(tmp_path / "unpacked", files)):
        for name, lstm in lstms.items():
            y, _ = cuprnn.infer(cuprnn.load(path, name), x.numpy())
            np.testing.assert_allclose(y, lstm(x)[0].detach(), rtol=0, atol=1e-6, equal_nan=False)
        assert list(tensors(path)) == ["action_net.weight", "action_net.bias"]
    survives_mutation(zip_bytes(files), count=40)
    with pytest.raises(FileError, match=r"Stable-Baselines3.*RecurrentPPO"):
        cuprnn.load(as_file(zip_bytes(stable_baselines3(torch.nn.Linear(4, 2).state_dict()))))


def tar_with_a_link():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("model.pkl")
        member.type, member.linkname = tarfile.SYMTYPE, "../model.pkl"
        archive.addfile(member)
    return buffer.getvalue()


def wrapped_often():
    data = PICKLE
    for _ in range(10):
        data = zlib.compress(data)
    return data


BAD = {
    "ends too early": lambda: WRAPPED["gzip"][:-9],
    "would expand": lambda: zlib.compress(zlib.compress(bytes(65 << 20), 1)),
    "nest deeper": wrapped_often,
    "holds a.pkl, b.pkl; unpack it": lambda: zip_bytes({"a.pkl": PICKLE, "b.pkl": PICKLE}),
    "holds nothing": tar_with_a_link,
    "dcp_to_torch": lambda: zip_bytes({"__0_0.distcp": b"", ".metadata": b""}),
}


@pytest.mark.parametrize("cause", BAD)
def test_what_is_wrong_is_named(as_file, cause):
    with pytest.raises(FileError, match=rf"model\.bin: .*{cause}"):
        cuprnn.load(as_file(BAD[cause]()))
