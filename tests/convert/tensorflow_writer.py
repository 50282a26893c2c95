"""TensorFlow's checkpoints and SavedModels, written without TensorFlow."""

import json
import struct

import numpy as np
import pytest

crc32c = pytest.importorskip("google_crc32c")

TYPES = {"float32": 1, "float64": 2, "int64": 9, "float16": 19}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def checksum(data):
    crc = crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def block(entries):
    data, last = b"", b""
    for key, value in entries:
        shared = max(n for n in range(len(key) + 1) if last.startswith(key[:n]))
        data += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        last = key
    return data + struct.pack("<II", 0, 1)


def table(blocks):
    """A LevelDB table of blocks by their last keys, with right checksums whatever they hold."""
    data = b""

    def add(content):
        nonlocal data
        handle = varint(len(data)) + varint(len(content))
        data += content + b"\0" + checksum(content + b"\0")
        return handle

    handles = [(key, add(content)) for key, content in blocks.items()]
    footer = add(block([])) + add(block(handles))
    return data + footer.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def entries_and_shards(values, count=1):
    shards, entries = [b""] * count, [(b"", field(1, count) + field(3, field(1, 1)))]
    for position, (key, value) in enumerate(sorted(values.items())):
        if isinstance(value, bytes):
            length = struct.pack("<I", len(value))
            data, kind = varint(len(value)) + checksum(length) + value, field(1, 7)
            crc = checksum(length + checksum(length) + value)
        else:
            data, crc = value.tobytes(), checksum(value.tobytes())
            kind = field(1, TYPES[value.dtype.name]) + field(
                2, b"".join(field(2, field(1, n)) for n in value.shape)
            )
        shard = position % count
        place = field(3, shard) + field(4, len(shards[shard])) + field(5, len(data))
        entries.append((key.encode(), kind + place + b"\x35" + crc))
        shards[shard] += data
    return entries, shards


def bundle(prefix, values, count=1):
    """The files of a checkpoint, by name."""
    entries, shards = entries_and_shards(values, count)
    files = {f"{prefix}.data-{number:05}-of-{count:05}": data for number, data in enumerate(shards)}
    return files | {
        f"{prefix}.index": table({part[-1][0]: block(part) for part in (entries[:1], entries[1:])})
    }


def tracked(root):
    """A tree of dictionaries as a checkpoint's values, and the configuration of each node that has one.

    A variable is `(name, array)`. The keys are mere numbers, as they are in many SavedModels.
    """
    nodes, values, configs, graph = [root], {}, {}, b""
    for number, node in enumerate(nodes):
        message = b""
        if isinstance(node, tuple):
            key = f"variables/{number}/.ATTRIBUTES/VARIABLE_VALUE"
            values[key] = np.asarray(node[1])
            message = field(2, field(1, "VARIABLE_VALUE") + field(2, node[0]) + field(3, key))
        for name, child in node.items() if isinstance(node, dict) else ():
            if name == "config":
                configs[number] = json.dumps(child)
                continue
            if not any(child is other for other in nodes):
                nodes.append(child)
            message += field(1, field(1, [child is other for other in nodes].index(True)) + field(2, name))
        graph += field(1, message)
    return values | {"_CHECKPOINTABLE_OBJECT_GRAPH": graph}, configs


def saved_model(root, separate_metadata=True):
    values, configs = tracked(root)
    texts = [configs.get(n, "") * (not separate_metadata) for n in range(max(configs, default=0) + 1)]
    objects = b"".join(field(1, field(4, field(3, text))) for text in texts)
    files = {"saved_model.pb": field(1, 1) + field(2, field(1, field(4, "serve")) + field(7, objects))}
    if separate_metadata:
        files["keras_metadata.pb"] = b"".join(
            field(1, field(2, n) + field(5, text)) for n, text in configs.items()
        )
    return files | bundle("variables/variables", values)


def layer(scope, arrays, **more):
    roles = zip(("kernel", "recurrent_kernel", "bias"), arrays, strict=False)
    return {"cell": {role: (f"{scope}/lstm_cell/{role}", array) for role, array in roles}, **more}
