"""Makes the real CPU provider pose as others, inside a real worker process.

TensorRT's rules for options and for its engine cache follow its documentation and source. This
shows what epaudit sends and how it reacts. It shows nothing about TensorRT itself.
"""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
HOME = Path(sys.prefix)
CONFIG = json.loads((HOME / "standin.json").read_text())
KNOWN = {
    CUDA: r"device_id|use_tf32|cudnn_conv_\w+|prefer_nhwc",
    TENSORRT: r"device_id|trt_\w+_(enable|fallback|path|shapes|level)",
}


def check_options(name, options):
    for key, value in options.items():
        if name in KNOWN and not re.fullmatch(KNOWN[name], key):
            raise RuntimeError(f'Unknown provider option: "{key}".')
        if re.match("trt_.*_(enable|fallback)", key) and value.lower() not in ("true", "false"):
            raise RuntimeError(f"The value for the key '{key}' should be 'True' or 'False'.")
    if sum("trt_profile" in key for key in options) not in (0, 3):
        raise RuntimeError("Give the min, opt and max profiles together.")


class FakeSession(ort.InferenceSession):
    def _create_inference_session(self, providers, provider_options, disabled_optimizers=None):
        self.posing, self.options = providers[0]
        self.fault, self.runs = None, 0
        if self.posing != CPU:
            self.pose(providers)
        super()._create_inference_session([CPU], None, disabled_optimizers)

    def pose(self, providers):
        with (HOME / "sessions.jsonl").open("a") as log:
            entry = {"providers": providers, "tf32": os.environ.get("NVIDIA_TF32_OVERRIDE")}
            log.write(json.dumps(entry | {"pid": os.getpid()}) + "\n")
        sys.stderr.write(CONFIG.get("log", "").format_map(os.environ) + "\n")
        if CONFIG.get("refuses"):
            raise RuntimeError(CONFIG["refuses"])
        for name, options in providers:
            check_options(name, options)
        model = Path(self._model_path)
        self.affected = CONFIG.get("op", "").encode() in model.read_bytes()
        cured = CONFIG.get("cure") and CONFIG["cure"].items() <= self.options.items()
        self.fault = CONFIG.get("once_cured" if cured else "fault") if self.affected else None
        if self.fault == "falls back":
            self.posing = CPU
        if self.fault == "cannot load":
            raise RuntimeError("no kernel for this operator")
        if self.options.get("trt_engine_cache_enable") == "True":
            # As in TensorRT's provider, the key has the file's name and leaves its weights out.
            fp16 = "_fp16" * (self.options["trt_fp16_enable"] == "True")
            engine = Path(self.options["trt_engine_cache_path"]) / f"{model.stem}{fp16}.engine"
            if engine.exists():
                self._model_path = str(engine)
            else:
                engine.write_bytes(model.read_bytes())

    def get_providers(self):
        return [self.posing, CPU]

    def get_provider_graph_assignment_info(self):
        owners = {"takes nothing": [CPU], "takes a quarter": [self.posing, CPU, CPU, CPU]}
        node = SimpleNamespace(op_type=CONFIG.get("op", "Conv"), name="")
        chosen = owners.get(self.fault, [self.posing])
        return [SimpleNamespace(ep_name=owner, get_nodes=lambda: [node]) for owner in chosen]

    def run(self, names, feed, options=None):
        fault = self.fault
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
            raise RuntimeError(f"CUDA failure 700 ; hostname={os.uname().nodename} ; {Path.home()}")
        if fault == "falls back late":
            self.posing = CPU
        large = any(
            getattr(value, "size", 0) >= CONFIG.get("from_size", 0) for value in feed.values()
        )
        if self.posing == CUDA and "NVIDIA_TF32_OVERRIDE" not in os.environ and large:
            feed = {
                name: value.astype(np.float16).astype(value.dtype) for name, value in feed.items()
            }
        values = super().run(names, feed, options)
        if fault == "is wrong" and large:
            return [value * np.float32(1.01) for value in values]
        if fault == "is wrong later":
            self.fault = "is wrong"
        if fault == "jitters, and is wrong once":
            self.runs += 1
            factor = 1.01 if self.runs == 2 else 1 + (self.runs > 1) * 2**-22
            return [value * np.float32(factor) for value in values]
        if fault == "jitters":
            self.fault = None
            return [np.nextafter(value, np.float32(9)) for value in values]
        return values


ort.InferenceSession = FakeSession
ort.get_available_providers = lambda: [*CONFIG["providers"], CPU]
ort.preload_dlls = lambda: None
ort.__version__ = CONFIG.get("version", ort.__version__)
