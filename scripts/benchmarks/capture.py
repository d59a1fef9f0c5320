"""What `epaudit run` adds to the calls of an application."""

import itertools
import statistics
import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.bench import EPAUDIT, Bench, Row
from benchmarks.measuring import Command
from epaudit.model.builder import make_model, make_node
from epaudit.model.signature import Slot

# Each defines `run` and `native`, which no capture sees. They take an array.
PYTHON = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("layers.onnx", options, ["CPUExecutionProvider"])
run, native = (lambda x, f=f: f(["y"], {"x": x}, None) for f in (session.run, session._sess.run))
"""
# It opens the wheel's library with dlopen. dlvsym gets at the table before that is wrapped.
C_API = """
import ctypes, importlib.util, pathlib
from ctypes import byref, c_char_p, c_int64, c_void_p as P
home = pathlib.Path(importlib.util.find_spec("onnxruntime").origin).with_name("capi")
library = ctypes.CDLL(str(path := next(home.glob("libonnxruntime.so.*"))))
(dlvsym := ctypes.CDLL(None).dlvsym).restype = P
function = lambda address: ctypes.CFUNCTYPE(P)(address)
entries = lambda address: ctypes.cast(address, ctypes.POINTER(P))
version = b"VERS_" + path.name.partition(".so.")[2].encode()
base = function(dlvsym(P(library._handle), b"OrtGetApiBase", version))()
table = entries(function(entries(base)[0])(16))
plain = function(table[9])
library.OrtGetApiBase()

def made(position, *arguments):
    assert not function(table[position])(*arguments, byref(result := P()))
    return result

environment, options, memory = made(3, 2, b""), made(10), made(69, 0, 0)
function(table[24])(options, 1)
session, names = made(7, environment, b"layers.onnx", options), [c_char_p(b"x"), c_char_p(b"y")]
wrapped, release = function(table[9]), function(table[96])

def call(f, x):
    value = made(49, memory, P(x.ctypes.data), P(x.nbytes), (c_int64 * 2)(*x.shape), P(2), 1)
    given = byref(names[0]), byref(value), P(1)
    assert not f(session, None, *given, byref(names[1]), P(1), byref(y := P()))
    release(value), release(y)

run, native = (lambda x, f=f: call(f, x) for f in (wrapped, plain))
"""
# It chooses the rows that make a call take a millisecond, and keeps them for later runs. Its calls
# take turns with native ones, so that a slow spell hits both.
LOOP = """
import json, pathlib, time, numpy, psutil

def seconds(run, x, calls):
    started = time.perf_counter()
    for _ in range(calls):
        x[0, 0] += 1e-3
        run(x)
    return time.perf_counter() - started

random = numpy.random.default_rng(0)
if not (known := pathlib.Path("rows.txt")).exists():
    least = min(seconds(native, random.random((64, 256), "f"), 2) for _ in range(500))
    known.write_text(str(round(64 * 0.002 / least)))
x, totals, sizes = random.random((int(known.read_text()), 256), "f"), numpy.zeros(2), []
for _ in range(500):
    totals += [seconds(run, x, 20), seconds(native, x, 20)]
    sizes.append(psutil.Process().memory_info().rss / 1e6)
pathlib.Path("loop.json").write_text(json.dumps([*totals, sizes[49], sizes[-1]]))
"""


def capture(bench: Bench) -> Iterator[Row]:
    """10,000 calls, timed by the application itself."""
    names, weight = ["x", "a", "b", "c", "y"], np.eye(256, dtype=np.float32)
    nodes = [make_node("MatMul", [a, "w"], b) for a, b in itertools.pairwise(names)]
    slots = [Slot(name, "float32", ("rows", 256)) for name in "xy"]
    model = make_model(nodes, slots[:1], slots[1], {"w": weight})
    (bench.folder / "layers.onnx").write_bytes(model.SerializeToString())
    commands: dict[str, Command] = {}
    for name, text in [("Python", PYTHON), *[("C", C_API)] * (sys.platform == "linux")]:
        (bench.folder / f"{name}.py").write_text(text + LOOP)
        alone = commands[f"{name} API, alone"] = [sys.executable, f"{name}.py"]
        commands[f"{name} API, captured"] = [*EPAUDIT, "run", "--", *alone]
    figures: dict[str, list[list[float]]] = {way: [] for way in commands}
    for _ in range(bench.repeats):
        for way, command in commands.items():
            bench.once(command)
            figures[way].append(bench.read("loop.json"))
    for way, runs in figures.items():
        total, native, early, late = map(statistics.median, zip(*runs, strict=True))
        over = statistics.median(run[0] / run[1] - 1 for run in runs)
        times = {
            "10,000 calls, s": f"{total:.2f}",
            "native": f"{native:.2f}",
            "over": f"{over:.1%}",
        }
        sizes = {"MB after 1,000": f"{early:.1f}", "MB after 10,000": f"{late:.1f}"}
        yield {"application": way, **times, **sizes}
