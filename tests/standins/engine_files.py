"""Writes the engines that fake_tensorrt.py loads. Their first bytes are laid out as real ones'."""

import json
import struct


def engine_bytes(model, version="8.6.0", layers=(), **notes):
    """`model` is serialised. `notes` has its `profiles`, and how it behaves."""
    text = json.dumps({"version": version, **notes}).encode()
    names = b"\0layers\0" + "\0".join(layers).encode()
    body = struct.pack("<I", len(text)) + text + model + names
    numbers = tuple(map(int, version.split(".")[:3]))
    if numbers < (8, 6):
        return struct.pack("<4s4xQQ8x", b"ptrt", 232, len(body) + 8) + body
    return struct.pack("<4s4xQQ3B5x", b"ftrt", 1, len(body) + 32, *numbers) + body


def engine_file(path, model, shapes=None, **keywords):
    """`shapes` has each dynamic input's least, usual and largest shape."""
    profiles = [{"shapes": shapes, "values": {}}] if shapes else []
    path.write_bytes(engine_bytes(model.SerializeToString(), **{"profiles": profiles, **keywords}))
    return path
