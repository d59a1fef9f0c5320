"""Opens an ONNX Runtime session as its settings say, and calls it as an application would."""

from __future__ import annotations

import importlib
import os
import re
import threading
import time
from functools import cached_property
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

Values = dict[str, Any]

_WRONG_BUFFER = re.compile("shape|dimension", re.IGNORECASE)
_KEPT = 1 << 16  # bytes
_registered: set[str] = set()


class NotRunning(Exception):
    """The session is not, or is no longer, on the provider that was asked for."""


class Overwritten(Exception):
    """A result has changed after the call that returned it."""


class _Strict(ort.InferenceSession):  # type: ignore[misc]
    def _create_inference_session(self, *arguments: Any, **keywords: Any) -> None:
        # Before 1.23 there is no other way to stop the silent retry on the CPU, without options.
        self.disable_fallback()
        super()._create_inference_session(*arguments, **keywords)


class Session:
    """`settings` has providers, its plugin and device, session, custom_ops, binding and keeps."""

    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        self.model, self.settings = model, settings
        self.quiet = ort.RunOptions()
        self.quiet.log_severity_level = 2
        for key, text in settings["session"].items():
            if key.startswith("run."):
                self.quiet.add_run_config_entry(key.removeprefix("run."), text)
        self._kept: dict[str, tuple[Any, bytes]] = {}
        self._open()

    @cached_property
    def _threads(self) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1024)

    def call(self, feeds: list[Values]) -> list[tuple[Values, float]]:
        """The outputs and the seconds of each call. Several start at once, each in a thread."""
        together = threading.Barrier(len(feeds))

        def timed(thread: int) -> tuple[Values, float]:
            feed = feeds[thread]
            together.wait()
            started = time.perf_counter()
            values = self._bound(feed, thread) if self.settings["binding"] else self.run(feed)
            return dict(zip(self.names, values)), time.perf_counter() - started

        results = list(self._threads.map(timed, range(len(feeds)))) if feeds[1:] else [timed(0)]
        self.check_provider()
        if self.settings.get("keeps"):
            self._keep(results[0][0])
        return results

    def run(self, feed: Values) -> list[Any]:
        return list(self.session.run(self.names, feed, self.quiet))

    def _keep(self, values: Values) -> None:
        """Hold on to small results for one more call, as applications do."""
        for name, (array, bits) in self._kept.items():
            if array.tobytes() != bits:
                raise Overwritten(f"a later call overwrote the result {name!r}, which was kept")
        arrays = {n: v for n, v in values.items() if getattr(v, "nbytes", _KEPT) < _KEPT}
        self._kept = {n: (a, a.tobytes()) for n, a in arrays.items() if a.dtype.kind != "O"}

    def _open(self) -> None:
        settings = self.settings
        options = session_options(settings["session"])
        for library in settings["custom_ops"]:
            options.register_custom_ops_library(library)
        self.provider, chosen = settings["providers"][0]
        if settings["plugin"]:
            self.provider = _add_plugin(options, chosen, settings)
        self._bindings: dict[int, tuple[object, Any, Values]] = {}
        self.session: Any = None  # so that an earlier one is freed first
        started = time.perf_counter()
        self.session = _Strict(
            self.model,
            options,
            providers=None if settings["plugin"] else list(map(tuple, settings["providers"])),
            disabled_optimizers=set(_items(settings["session"].get("disabled_optimizers", ""))),
        )
        self.build_seconds = time.perf_counter() - started
        self.names = [value.name for value in self.session.get_outputs()]
        self.check_provider()

    def _bound(self, feed: Values, thread: int) -> list[Any]:
        """Each thread keeps its buffers for as long as the shapes stay, and updates them."""
        place = self.settings["binding"]["device"], self.settings["binding"]["device_id"]
        shapes = {name: array.shape for name, array in feed.items()}
        earlier, binding, buffers = self._bindings.get(thread, (None, None, {}))
        if shapes == earlier:
            for name, array in feed.items():
                if array.size:
                    buffers[name].update_inplace(array)
            try:
                return self._run_bound(binding)
            except Exception as error:  # an output whose shape depends on values needs a new buffer
                if not _WRONG_BUFFER.search(str(error)):
                    raise
        if binding and self.settings["binding"]["replays"]:
            del binding, buffers
            self._open()  # a captured graph is for one set of buffers
        binding = self.session.io_binding()
        buffers = {name: self._placed(array, *place) for name, array in feed.items()}
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
        if place[0] == "webgpu":  # its graph needs fixed outputs too, so one plain call sizes them
            plain = ort.RunOptions()
            plain.add_run_config_entry("gpu_graph_id", "-1")
            for name, array in zip(self.names, self.session.run(self.names, feed, plain)):
                binding.bind_ortvalue_output(name, self._placed(array, *place))
        else:
            for name in self.names:
                binding.bind_output(name, *place)
        self._bindings[thread] = shapes, binding, buffers
        return self._run_bound(binding)

    def _placed(self, array: Any, device: str, number: int) -> Any:
        if device != "webgpu":
            return ort.OrtValue.ortvalue_from_numpy(array.copy(), device, number)
        value = self.session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, device)
        value.update_inplace(array)
        return value

    def _run_bound(self, binding: Any) -> list[Any]:
        binding.synchronize_inputs()
        self.session.run_with_iobinding(binding, self.quiet)
        binding.synchronize_outputs()
        return [array.copy() for array in binding.copy_outputs_to_cpu()]

    def check_provider(self) -> None:
        """Raises if the session has left it."""
        active = [*self.session.get_providers(), "CPUExecutionProvider"]
        if self.provider not in active:
            raise NotRunning(f"ONNX Runtime fell back from {self.provider} to {active[0]}")


def session_options(settings: dict[str, str]) -> Any:
    """A key with a dot is a config entry, and most others are attributes."""
    options = ort.SessionOptions()
    for key, text in settings.items():
        if "." in key:
            options.add_session_config_entry(key, text)
        elif key == "free_dimension_overrides":
            for name, _, size in (item.rpartition(":") for item in _items(text)):
                options.add_free_dimension_override_by_name(name, int(size))
        elif key != "disabled_optimizers":
            setattr(options, key, _like(getattr(options, key), text))
    return options


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _like(default: Any, text: str) -> Any:
    if isinstance(default, bool):
        return {"1": True, "true": True, "0": False, "false": False}[text.lower()]
    members = getattr(type(default), "__members__", None)
    if members:
        numbered = {str(int(member)): member for member in members.values()}
        return {**members, **numbered}[text.rpartition(".")[2].upper()]
    return type(default)(text)


def _add_plugin(options: Any, chosen: dict[str, str], settings: dict[str, Any]) -> str:
    module, device, number = settings["plugin"], settings["device"], int(settings["device_number"])
    if not hasattr(ort, "register_execution_provider_library"):
        raise NotRunning(f"plugins need ONNX Runtime 1.23 or later, not {ort.__version__}")
    plugin = importlib.import_module(module)
    name: str = plugin.get_ep_name()
    if name not in _registered:
        # TensorRT RTX takes this name for its own, so it must be the one that is looked for.
        ort.register_execution_provider_library(name, plugin.get_library_path())
        _registered.add(name)
    if hasattr(plugin, "get_qnn_htp_path") and not any(key.startswith("backend") for key in chosen):
        chosen = {**chosen, "backend_path": plugin.get_qnn_htp_path()}
    found = [d for d in ort.get_ep_devices() if d.ep_name == name]
    found = [d for d in found if d.ep_metadata.get("ov_device", device) == device]
    if not found:
        raise NotRunning(f"the plugin {module} offers no {device + ' ' if device else ''}device")
    if number >= len(found):
        raise NotRunning(
            f"the plugin {module} has no device {number}; its last is {len(found) - 1}"
        )
    options.add_provider_for_devices([found[number]], chosen)
    return name
