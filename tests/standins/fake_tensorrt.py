"""TensorRT's Python API on the CPU provider. It shows what epaudit asks for, and how it reacts.

Its names and its refusals follow the real modules of 8.5, 8.6 and TensorRT RTX. `standin.json`:

    tensorrt   the version, which decides what there is
    misreads   it gets wrong what tensorrt8.py lists
    op, factor a wrong value behind each such node; with `at`, only under that builder flag
    cure       a setting of the builder with which that goes away
    rounds     with the FP16 flag, it takes its inputs in fp16
    lacks      operators that its parser refuses, in the words of `says`
    cannot_build  its builder's error, for any model that has `op`
    other_api  it does not take an allocator in the known way
    no_gpu     there is no driver

An engine file is the real header, JSON, and the model. `engine_file` writes one.
"""

import ctypes
import enum
import json
import struct
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import fake_driver
import fake_runtime
import numpy as np
import onnx
from engine_files import engine_bytes
from fake_runtime import CONFIG, HOME

__version__ = CONFIG["tensorrt"]
RELEASE = tuple(map(int, __version__.split(".")[:3]))
if not CONFIG.get("no_gpu"):
    fake_driver.install()


def _enum(name, *members):
    return enum.IntEnum(name, " ".join(members), start=0)


WEAK = RELEASE < (11,)
BuilderFlag = _enum(
    "BuilderFlag",
    "TF32 REFIT DIRECT_IO SPARSE_WEIGHTS DISABLE_TIMING_CACHE",
    "FP16 INT8 OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS" * WEAK,
    "BF16" * (WEAK and RELEASE >= (9,)),
)
NetworkDefinitionCreationFlag = _enum(
    "NetworkDefinitionCreationFlag", "EXPLICIT_BATCH" * WEAK, "STRONGLY_TYPED" * (RELEASE >= (9,))
)
DataType = _enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8", "INT64" * (RELEASE >= (9,)))
TacticSource = _enum("TacticSource", "CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS")
PreviewFeature = _enum("PreviewFeature", "FASTER_DYNAMIC_SHAPES_0805")
MemoryPoolType = _enum("MemoryPoolType", "WORKSPACE")
TensorIOMode = _enum("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _enum("TensorLocation", "DEVICE HOST")
TensorFormat = _enum("TensorFormat", "LINEAR CHW16")
LayerInformationFormat = _enum("LayerInformationFormat", "ONELINE JSON")
TYPES = {1: "FLOAT", 11: "FLOAT", 10: "HALF", 3: "INT8", 6: "INT32", 9: "BOOL", 2: "UINT8"}
TYPES[7] = "INT64" if RELEASE >= (9,) else "INT32"
SIZED_BY_VALUES = {"NonZero", "NonMaxSuppression"}


class ILogger:
    Severity = _enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")


class Logger(ILogger):
    def __init__(self, least=None):
        pass

    def log(self, severity, message):
        print(message, file=sys.stderr)


class IOutputAllocator:
    pass


def init_libnvinfer_plugins(logger, namespace):
    return True


def _is_sized_late(model):
    return any(node.op_type in SIZED_BY_VALUES for node in model.graph.node)


def _numpy(dtype):
    return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(dtype.name, dtype.name.lower()))


def _tensor(model, value):
    declared = value.type.tensor_type
    shaping = {n for node in model.graph.node if node.op_type == "Reshape" for n in node.input[1:]}
    return SimpleNamespace(
        name=value.name,
        code=declared.elem_type,
        dtype=DataType[TYPES[declared.elem_type]],
        shape=tuple(d.dim_value if d.HasField("dim_value") else -1 for d in declared.shape.dim),
        is_shape_tensor=value.name in shaping,
    )


def _inputs(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return [_tensor(model, value) for value in model.graph.input if value.name not in weights]


class Layer:
    num_outputs, precision, output_type = 1, None, None

    def __init__(self, node):
        self.name = node.name or f"node_of_{node.output[0]}"

    def get_output(self, number):
        return SimpleNamespace(dtype=DataType.FLOAT)

    def set_output_type(self, number, dtype):
        self.output_type = dtype


class OnnxParser:
    def __init__(self, network, logger):
        self.network, self.logger, self.errors = network, logger, []

    num_errors = property(lambda self: len(self.errors))

    def get_error(self, number):
        node, words = self.errors[number]
        return SimpleNamespace(node=lambda: node, desc=lambda: words)

    def parse_from_file(self, path):
        model, network = onnx.load(path), self.network
        for number, node in enumerate(model.graph.node):
            if node.op_type in CONFIG.get("lacks", ()):
                usual = f"Assertion failed: {node.op_type} is not supported"
                self.errors.append((number, CONFIG.get("says", usual)))
        if not all(value.type.tensor_type.elem_type for value in model.graph.output):
            self.errors.append((-1, "Failed to convert ONNX data type to TensorRT data type."))
        if not all(value.type.tensor_type.HasField("shape") for value in model.graph.input):
            self.errors.append((-1, "An input has no rank."))
        inputs, layers = _inputs(model), list(map(Layer, model.graph.node))
        vars(network).update(path=path, model=model, layers=layers, num_layers=len(layers))
        vars(network).update(num_inputs=len(inputs), get_input=inputs.__getitem__)
        network.get_layer = layers.__getitem__
        return not self.errors


class Profile:
    def __init__(self):
        self.bounds = {"shapes": {}, "values": {}}

    def set_shape(self, name, *bounds):
        self.bounds["shapes"][name] = list(map(list, bounds))

    def set_shape_input(self, name, *bounds):
        self.bounds["values"][name] = list(map(list, bounds))


class Config:
    __slots__ = ("avg_timing_iterations", "flags", "others", "profiles", "timings")
    __slots__ += ("builder_optimization_level",) * (RELEASE >= (8, 6))

    def __init__(self):
        self.flags, self.others, self.profiles, self.timings = {"TF32"}, {}, [], None

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def clear_flag(self, flag):
        self.flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self.profiles.append(profile.bounds)

    def set_memory_pool_limit(self, pool, size):
        self.others[pool.name] = size

    def set_preview_feature(self, feature, is_on):
        self.others[feature.name] = is_on

    def get_tactic_sources(self):
        return self.others.get("tactics", 0b1111)

    def set_tactic_sources(self, mask):
        self.others["tactics"] = mask

    def create_timing_cache(self, data):
        return SimpleNamespace(serialize=lambda: bytes(data) + b".")

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache

    def get_timing_cache(self):
        return self.timings


class Builder:
    create_builder_config, create_optimization_profile = Config, Profile

    def __init__(self, logger):
        self.logger = logger

    def create_network(self, flags=0):
        assert flags & 1 or RELEASE >= (10,), "the parser needs an explicit batch"
        typed = getattr(NetworkDefinitionCreationFlag, "STRONGLY_TYPED", 8)
        return SimpleNamespace(is_typed=bool(flags >> typed & 1) or not WEAK)

    def build_serialized_network(self, network, config):
        settings = config.others | {
            "flags": sorted(config.flags),
            "level": getattr(config, "builder_optimization_level", 3),
            "wide": [each.name for each in network.layers if each.precision is DataType.FLOAT],
            "typed": network.is_typed,
            "timed": config.timings is not None,
        }
        with (HOME / "builds.jsonl").open("a") as log:
            print(json.dumps(settings | {"profiles": config.profiles}), file=log)
        if problem := self._problem(network, config):
            return self.logger.log(ILogger.Severity.ERROR, problem)
        model, notes = network.model.SerializeToString(), {"profiles": config.profiles}
        if CONFIG.get("misreads"):
            from tensorrt8 import misread

            model, notes["layers"], warning = misread(network.path)
            if warning:
                self.logger.log(ILogger.Severity.WARNING, warning.rpartition("WARNING] ")[2])
        is_cured = CONFIG.get("cure") and CONFIG["cure"].items() <= settings.items()
        ops = (n.op_type for n in network.model.graph.node if Layer(n).name not in settings["wide"])
        is_wrong = CONFIG.get("op") in ops and CONFIG.get("at", "") in ("", *config.flags)
        notes["factor"] = CONFIG.get("factor", 1.01) if is_wrong and not is_cured else None
        notes["rounds"] = CONFIG.get("rounds") and "FP16" in config.flags
        return engine_bytes(model, __version__, **notes)

    def _problem(self, network, config):
        if (said := CONFIG.get("cannot_build")) and CONFIG.get("op", "") in str(network.model):
            return said
        bounds = next(iter(config.profiles), {"shapes": {}, "values": {}})
        for tensor in _inputs(network.model):
            if -1 in tensor.shape or tensor.is_shape_tensor:
                own = bounds["values" if tensor.is_shape_tensor else "shapes"].get(tensor.name)
                if not own:
                    return "Network has dynamic or shape inputs, but no optimization profile."
                if CONFIG.get("one_shape") and own[0] != own[2]:
                    return "Profile kMIN values are not self-consistent."
        if not config.profiles and _is_sized_late(network.model) and RELEASE < (9,):
            return "Assertion profile != nullptr failed. need profile"
        casts = (a.i for node in network.model.graph.node for a in node.attribute if a.name == "to")
        if 10 in casts and not (network.is_typed or "FP16" in config.flags):
            return "fp16 precision has been set for a layer, but fp16 is not configured"
        return "invalid flags" if network.is_typed and {"FP16", "INT8"} & config.flags else None


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        data = bytes(plan)
        (length,) = struct.unpack_from("<I", data, 32)
        notes = json.loads(data[36 : 36 + length])
        problem = notes.get("refusal")
        if notes["version"] != __version__:
            problem = "The engine plan file is not compatible with this version of TensorRT"
        if "plugin" in notes and notes["plugin"] not in Path("/proc/self/maps").read_text():
            problem = "getPluginCreator could not find plugin: Warp version: 1"
        if problem:
            return self.logger.log(ILogger.Severity.ERROR, problem)
        with (HOME / "loaded.txt").open("a") as log:
            print(len(data), file=log)
        return ICudaEngine(notes, data[36 + length :].partition(b"\0layers\0")[0], self.logger)


class ICudaEngine:
    def __init__(self, notes, content, logger):
        self.notes, self.logger, model = notes, logger, onnx.load_from_string(content)
        self.inputs = {tensor.name: tensor for tensor in _inputs(model)}
        self.tensors = self.inputs | {v.name: _tensor(model, v) for v in model.graph.output}
        self.is_sized_late = _is_sized_late(model)
        self.num_io_tensors = len(self.tensors)
        self.num_optimization_profiles = len(notes.get("profiles") or [None])
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.onnx")).write_bytes(content)
            if notes.get("factor"):
                self.session = fake_runtime.planted(path, notes["factor"])
            else:
                options = fake_runtime.ort.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = 1, 3
                self.session = fake_runtime.RealSession(content, options, [fake_runtime.CPU])

    def create_execution_context(self):
        return IExecutionContext(self)

    def create_engine_inspector(self):
        text = json.dumps({"Layers": self.notes.get("details", [])})
        return SimpleNamespace(get_engine_information=lambda form: text)

    def get_tensor_name(self, number):
        return list(self.tensors)[number]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self.inputs else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name):
        """A size that no profile lets vary is fixed."""
        every = [each["shapes"].get(name) for each in self.notes.get("profiles") or ()]
        if not (every and every[0]):
            return self.tensors[name].shape
        sizes = zip(*(shape for bounds in every for shape in bounds), strict=True)
        return tuple(each[0] if len(set(each)) == 1 else -1 for each in sizes)

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_format(self, name):
        return TensorFormat[self.notes.get("format", "LINEAR")]

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return name in self.inputs and self.inputs[name].is_shape_tensor

    def get_tensor_profile_shape(self, name, number):
        return self.notes["profiles"][number]["shapes"][name]

    def _values(self, number, name):
        bounds = self.notes["profiles"][number]["values"][name]
        return bounds if RELEASE >= (10,) else [each[:1] for each in bounds]

    locals()["get_tensor_profile_values" if RELEASE >= (10,) else "get_profile_shape_input"] = (
        _values
    )


class IExecutionContext:
    def __init__(self, engine):
        self.engine, self.active_optimization_profile = engine, 0
        self.shapes = {name: engine.get_tensor_shape(name) for name in engine.inputs}
        self.addresses, self.allocators, self.sizes = {}, {}, {}

    def set_optimization_profile_async(self, number, stream):
        self.active_optimization_profile = number
        return True

    def set_input_shape(self, name, shape):
        if -1 in self.engine.get_tensor_shape(name):
            least, _, most = self.engine.get_tensor_profile_shape(
                name, self.active_optimization_profile
            )
            if not all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True)):
                return False
        self.shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return bool(address)

    def get_tensor_address(self, name):
        return self.addresses.get(name, 0)

    def set_output_allocator(self, name, allocator):
        if CONFIG.get("other_api"):
            raise TypeError("incompatible function arguments")
        self.allocators[name] = allocator
        return True

    def get_tensor_shape(self, name):
        if name in self.shapes:
            return self.shapes[name]
        shape = self._outputs(zeros=True)[name].shape
        return (-1, *shape[1:]) if self.engine.is_sized_late and shape else shape

    def execute_async_v3(self, stream_handle):
        try:
            outputs = self._outputs()
        except Exception as error:
            self.engine.logger.log(ILogger.Severity.ERROR, str(error))
            return False
        for name, array in outputs.items():
            data, address = array.astype(_numpy(self.engine.get_tensor_dtype(name))).tobytes(), 0
            if allocator := self.allocators.get(name):
                last, self.sizes[name] = self.sizes.get(name, 512), len(data)
                asked = last if __version__.startswith("8.5") else len(data)
                address = allocator.reallocate_output(name, 0, asked, 256)
                allocator.notify_shape(name, array.shape)
                self.shapes[name] = array.shape  # and it stays so for the next call
            fake_driver.view(address or self.addresses[name], len(data))[:] = bytearray(data)
        return True

    def execute_v2(self, bindings):
        self.addresses |= dict(zip(self.engine.tensors, bindings, strict=True))
        return self.execute_async_v3(0)

    def _outputs(self, zeros=False):
        feed = {}
        for name, tensor in self.engine.inputs.items():
            array = np.zeros(self.shapes[name], _numpy(tensor.dtype))
            if tensor.is_shape_tensor:
                ctypes.memmove(array.ctypes.data, self.addresses[name], array.nbytes)
            elif name in self.addresses or not zeros:
                data = fake_driver.view(self.addresses[name], array.nbytes).tobytes()
                array = np.frombuffer(data, array.dtype).reshape(array.shape)
            if self.engine.notes.get("rounds") and array.dtype == np.float32:
                array = array.astype(np.float16)
            feed[name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.code))
        names = [value.name for value in self.engine.session.get_outputs()]
        return dict(zip(names, self.engine.session.run(None, feed), strict=True))


__all__ = [name for name in dir() if name[0].isupper()]
__all__ += ["__version__", "init_libnvinfer_plugins"]
