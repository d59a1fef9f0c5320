"""Makes the real CPU provider pose as others, inside a real worker process.

TensorRT's rules for options and for its engine cache follow its documentation and source. This
shows what epaudit sends and how it reacts. It shows nothing about TensorRT itself.

A wrong value is planted in the graph, behind each node of the operator `op`. It spreads from there,
or hides, as a wrong kernel's does.
"""

import ctypes
import faulthandler
import itertools
import json
import os
import re
import signal
import socket
import sys
import threading
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
RealSession, from_numpy = ort.InferenceSession, ort.OrtValue.ortvalue_from_numpy
HOME = Path(sys.prefix)
CONFIG = json.loads((HOME / "standin.json").read_text())
FACTORS = itertools.cycle(1 + n / 100 for n in range(1, 8))
LIBRARY = []  # what stays in memory after a session
KNOWN = {
    CUDA: r"device_id|use_tf32|cudnn_conv_\w+|prefer_nhwc|enable_cuda_graph",
    TENSORRT: r"device_id|trt_\w+_(enable|fallback|path|paths|shapes|level|exclude)",
}


def check_options(name, options):
    for key, value in options.items():
        if name in KNOWN and not re.fullmatch(KNOWN[name], key):
            raise RuntimeError(f'Unknown provider option: "{key}".')
        if key == "trt_op_types_to_exclude" and CONFIG.get("version", "").startswith("1.17"):
            raise RuntimeError(f"Invalid TensorRT EP option: {key}")
        if re.match("trt_.*_(enable|fallback)", key) and value.lower() not in ("true", "false"):
            raise RuntimeError(f"The value for the key '{key}' should be 'True' or 'False'.")
    if sum("trt_profile" in key for key in options) not in (0, 3):
        raise RuntimeError("Give the min, opt and max profiles together.")


def profiled_names(options):
    """The provider splits each entry at its first colon."""
    entries = options.get("trt_profile_min_shapes", "").split(",")
    return {entry.partition(":")[0] for entry in entries if entry}


def planted(path, factor):
    """With the output of each node that `op` names, or that reads it, times `factor`."""
    from onnx import ModelProto, NodeProto, TensorProto  # quicker than onnx

    model = ModelProto.FromString(Path(path).read_bytes())
    wanted = CONFIG.get("op", model.graph.node[-1].op_type).split()

    def plant(graph):
        for position, node in reversed(list(enumerate(graph.node))):
            for attribute in node.attribute:
                plant(attribute.g)
            if {node.op_type, *node.input} & set(wanted):
                name, node.output[0] = node.output[0], f"right {node.output[0]}"
                by = TensorProto(name=f"by {name}", data_type=1, float_data=[factor])
                cast = NodeProto(
                    op_type="CastLike", input=[by.name, node.output[0]], output=[f"as {name}"]
                )
                wrong = NodeProto(
                    op_type="Mul", input=[node.output[0], f"as {name}"], output=[name]
                )
                graph.initializer.append(by)
                if CONFIG.get("fills_nan"):  # with the factor
                    wrong.output[0], is_nan = f"times {name}", f"nan {name}"
                    inputs = [is_nan, f"as {name}", wrong.output[0]]
                    filled = NodeProto(op_type="Where", input=inputs, output=[name])
                    found = NodeProto(op_type="IsNaN", input=wrong.output, output=[is_nan])
                    graph.node.insert(position + 1, filled)
                    graph.node.insert(position + 1, found)
                graph.node.insert(position + 1, wrong)
                graph.node.insert(position + 1, cast)

    plant(model.graph)
    model.opset_import[0].version = max(model.opset_import[0].version, 15)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(Path(path).parent)
    )
    return RealSession(model.SerializeToString(), options, [CPU])


def holds(condition, feed):
    """`when` is an expression over the inputs. It is false of a cut that lacks one."""
    try:
        return bool(eval(condition, {}, feed))
    except NameError:
        return False


class FakeBinding(ort.IOBinding):
    def __init__(self, session):
        super().__init__(session)
        self.inputs, self.outputs, self.copies = {}, [], session.posing != CPU

    def bind_ortvalue_input(self, name, value):
        self.inputs[name] = value

    def bind_cpu_input(self, name, array):
        """A provider with a device of its own copies it there now."""
        self.inputs[name] = from_numpy(array.copy() if self.copies else array)

    def bind_output(self, name, device="cpu", device_id=0):
        pass

    def get_outputs(self):
        return list(map(from_numpy, self.outputs))

    def copy_outputs_to_cpu(self):
        return self.outputs


class FakeSession(RealSession):
    def _create_inference_session(self, providers, provider_options, disabled_optimizers=None):
        providers = providers or CHOSEN[-1:] or [CPU]
        providers = [(each, {}) if isinstance(each, str) else each for each in providers]
        self._fallback_providers = [CPU]
        self.posing, self.options = providers[0]
        self.fault, self.runs, self.captured = None, 0, None
        self.wrong, self.busy = {}, threading.Lock()
        if self.posing != CPU:
            self.pose(providers)
        super()._create_inference_session([CPU], None, disabled_optimizers)
        if not profiled_names(self.options) <= {value.name for value in self.get_inputs()}:
            raise RuntimeError("The shapes name an input that the model does not have.")

    def pose(self, providers):
        with (HOME / "sessions.jsonl").open("a") as log:
            entry = {"providers": providers, "tf32": os.environ.get("NVIDIA_TF32_OVERRIDE")}
            log.write(json.dumps(entry | {"pid": os.getpid()}) + "\n")
        sys.stderr.write(CONFIG.get("log", "").format_map(os.environ) + "\n")
        LIBRARY.append(b"x" * CONFIG.get("library_bytes", 0))
        time.sleep(CONFIG.get("builds_in", 0))
        if CONFIG.get("refuses"):
            raise RuntimeError(CONFIG["refuses"])
        for name, options in providers:
            check_options(name, options)
        model = Path(self._model_path)
        self.affected = any(
            op.encode() in model.read_bytes() for op in CONFIG.get("op", "").split() or [""]
        )
        settings = self.options | {
            "threads": getattr(self._sess_options, "intra_op_num_threads", 0)
        }
        cure = CONFIG.get("cure")
        cured = cure and all(settings.get(key) == value for key, value in cure.items())
        self.fault = CONFIG.get("once_cured" if cured else "fault") if self.affected else None
        if self.fault == "falls back":
            self.posing = CPU
        if self.fault == "crashes loading":
            os.abort()
        if self.fault == "cannot load":
            raise RuntimeError("no kernel for this operator")
        if most := CONFIG.get("most_outputs"):
            from onnx import load

            if len(load(model, load_external_data=False).graph.output) > most:
                raise RuntimeError("TensorRT EP failed to create engine from network")
        content, layers = model.read_bytes(), []
        if CONFIG.get("misreads") and self.posing == TENSORRT:
            from tensorrt8 import misread

            content, layers, warning = misread(model, sees_constants=False)
            sys.stderr.write(f"{warning}\n")
            self._model_path, self._model_bytes = None, content
        if timings := self.options.get("trt_timing_cache_path"):
            (file := Path(timings, "TensorrtExecutionProvider_cache_sm90.timing")).touch()
            if file.read_bytes():
                raise RuntimeError(f"TensorRT EP could not create timing cache: {file}")
        if self.options.get("trt_engine_cache_enable") == "True":
            # As in TensorRT's provider, the key has the file's name and leaves its weights out.
            fp16 = "_fp16" * (self.options.get("trt_fp16_enable") == "True")
            # On Windows it reads the UTF-8 bytes of the path in the system's code page.
            folder = Path(self.options["trt_engine_cache_path"].encode().decode("latin-1"))
            engine = folder / f"{model.stem}{fp16}.engine"
            tf32, now = engine.with_suffix(".tf32"), os.environ.get("NVIDIA_TF32_OVERRIDE", "-1")
            if engine.exists():
                self._model_path = str(engine.absolute())
            else:
                engine.write_bytes("\0".join(layers).encode() or content)
                tf32.write_text(now)
            if (built := tf32.read_text() if tf32.exists() else "-1") != now:
                raise RuntimeError(
                    "Myelin (Inconsistent setting of NVIDIA_TF32_OVERRIDE env var at build "
                    f"{built} and at execution {now})"
                )

    def rounds(self):
        """Whether it takes its inputs in fp16. TensorRT 11 ignores the flag, and so does QNN."""
        has_flags = not CONFIG.get("libraries", {}).get("tensorrt", "").startswith("11")
        asked = has_flags and self.options.get("trt_fp16_enable") == "True"
        return CONFIG.get("rounds") and (asked or self.posing == "QNNExecutionProvider")

    def get_providers(self):
        return [self.posing, CPU]

    def get_provider_graph_assignment_info(self):
        owners = {"takes nothing": [CPU], "takes a quarter": [self.posing, CPU, CPU, CPU]}
        node = SimpleNamespace(op_type=CONFIG.get("op", "Conv"), name="")
        chosen = owners.get(self.fault, [self.posing])
        return [SimpleNamespace(ep_name=owner, get_nodes=lambda: [node]) for owner in chosen]

    def io_binding(self):
        return FakeBinding(self)

    def run_with_iobinding(self, binding, options=None):
        # A CUDA graph goes on reading the buffers that it captured.
        inputs = binding.inputs
        if self.options.get("enable_cuda_graph") == "1":
            inputs = self.captured = self.captured or dict(inputs)
        feed = {name: value.numpy() for name, value in inputs.items()}
        binding.outputs = self.compute(None, feed, options, bound=True)

    def run(self, names, feed, options=None):
        values = self.compute(names, feed, options)
        return [] if self.options.get("enable_cuda_graph") == "1" and self.runs > 1 else values

    def compute(self, names, feed, options, bound=False):
        fault = self.fault
        self.runs += 1
        time.sleep(CONFIG.get("sleeps", 0) * (self.posing != CPU))
        if CONFIG.get("records") and self.posing != CPU:
            with (HOME / "calls.txt").open("a") as calls:
                print(zlib.crc32(b"".join(feed[n].tobytes() for n in sorted(feed))), file=calls)
        if fault == "crashes":
            sys.stderr.write("Skipping tactic 3\n" * 50_000 + "last words\n")
            sys.stderr.flush()
            os.abort()
        if fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hangs":
            (HOME / "hanging").touch()
            time.sleep(600)
        if fault == "raises":
            raise RuntimeError(
                f"CUDA failure 700 ; hostname={socket.gethostname()} ; {Path.home()}"
            )
        if fault == "falls back late":
            self.posing = CPU
        large = any(
            getattr(value, "size", 0) >= CONFIG.get("from_size", 0) for value in feed.values()
        )
        if fault == "segfaults":
            faulthandler._sigsegv() if os.name == "nt" else ctypes.string_at(8)
        has_tf32 = (
            self.posing == CUDA
            and self.options.get("use_tf32") == "1"
            and "NVIDIA_TF32_OVERRIDE" not in os.environ
            and large
        )
        if has_tf32 or self.rounds():
            floats = {n: v for n, v in feed.items() if getattr(v, "dtype", None) == np.float32}
            feed = feed | {n: v.astype(np.float16).astype(v.dtype) for n, v in floats.items()}
        wrong = {
            "is wrong": large and holds(CONFIG.get("when", "True"), feed),
            "is wrong later": self.runs > 1,
            "races": self.runs % CONFIG.get("every", 2) == 0,
            "always races": True,
            "is wrong when bound": bound,
            "is wrong in company": fault == "is wrong in company" and self.meets_another(),
            "jitters, and is wrong once": self.runs == 2,
        }
        jitters = "jitters" in (fault or "") and self.runs > 1
        if not (wrong.get(fault) or jitters):
            return super().run(names, feed, options)
        factor = CONFIG.get("factor", 1.01) if wrong.get(fault) else 1 + 2**-22
        if fault == "always races":
            factor = next(FACTORS)
        if factor not in self.wrong:
            self.wrong[factor] = planted(self._model_path, factor)
        return self.wrong[factor].run(names, feed, options)

    def meets_another(self):
        if alone := self.busy.acquire(blocking=False):
            time.sleep(0.02)
            self.busy.release()
        return not alone


def preload():
    """The worker then reports the `libraries` as loaded."""
    if "libraries" in CONFIG and "loaded" in sys.modules:
        sys.modules["loaded"].libraries = lambda: CONFIG["libraries"]


def without_clear_refs(path, text, write=Path.write_text):
    if path.name == "clear_refs":
        raise OSError("as on Windows, or under gVisor")
    return write(path, text)


if CONFIG.get("keeps_peak"):
    Path.write_text = without_clear_refs

# A plugin names itself as it was registered, as TensorRT RTX does.
DEVICES, CHOSEN = [], []
ort.register_execution_provider_library = lambda name, path: DEVICES.append(
    SimpleNamespace(ep_name=name, ep_metadata={})
)
ort.get_ep_devices = lambda: DEVICES
ort.SessionOptions.add_provider_for_devices = lambda self, devices, options: CHOSEN.append(
    (devices[0].ep_name, options)
)
ort.OrtValue.ortvalue_from_numpy = lambda array, *device: from_numpy(array)
ort.InferenceSession = FakeSession
ort.get_available_providers = lambda: [*CONFIG["providers"], CPU]
ort.preload_dlls = preload
ort.__version__ = CONFIG.get("version", ort.__version__)
