"""ONNX Runtime as a backend. The files beside this one do the work."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from epaudit.backends.backend import SCRIPTS, Backend
from epaudit.backends.ort import releases
from epaudit.backends.ort.advice import advice
from epaudit.backends.ort.experiments import exclusions, experiments, guilty_optimizers, unfused
from epaudit.backends.ort.providers import (
    CPU,
    installation_of,
    known_keys,
    known_provider,
    offered_providers,
    openvino_device,
    provider_named,
)
from epaudit.backends.ort.releases import release_of
from epaudit.backends.ort.reproducer import write_script
from epaudit.backends.ort.sessions import open_session, start_provider
from epaudit.backends.ort.settings import (
    DISABLED,
    disabled_in,
    installed,
    is_on,
    own_options,
    settings_of,
    tf32_off,
    untied,
    variables_of,
)
from epaudit.backends.ort.starts import diagnosed, ready, refusal
from epaudit.backends.ort.vetting import private_keys, vetted
from epaudit.backends.run import Call
from epaudit.backends.runner import Runner
from epaudit.backends.target import OWN, Environment, Target, Traits
from epaudit.backends.tensorrt.evidence import fused_layers, warnings_on
from epaudit.base import replace
from epaudit.records import Runtime


class OnnxRuntime(Backend):
    """A target's `provider` is the full name of an execution provider."""

    worker = SCRIPTS / "main.py"
    needs = "ONNX Runtime 1.16+, so install those there, or give --env onnxruntime"

    variables = staticmethod(variables_of)
    untied = staticmethod(untied)
    open = staticmethod(open_session)
    ready = staticmethod(ready)
    diagnosed = staticmethod(diagnosed)
    refusal = staticmethod(refusal)
    vetted = staticmethod(vetted)
    private_keys = staticmethod(private_keys)
    experiments = staticmethod(experiments)
    sharpened = staticmethod(guilty_optimizers)
    unfused = staticmethod(unfused)
    fused_layers = staticmethod(fused_layers)
    warnings_on = staticmethod(warnings_on)
    exclusions = staticmethod(exclusions)
    advice = staticmethod(advice)
    tf32_off = staticmethod(tf32_off)
    reproducer = staticmethod(write_script)

    def name_of(self, text: str) -> str | None:
        """One that is known, or that is named in full, as one of another build must be."""
        is_named = known_provider(text) or re.match("onnxruntime_ep_|.*ExecutionProvider$", text)
        return provider_named(text).key if is_named else None

    def names(self, runner: Runner | None = None, where: Environment = OWN) -> list[str]:
        if not runner:
            return known_keys()
        plain = Target(self, CPU.name, environment=where, is_reference=True)
        return [provider.name for provider in offered_providers(installed(runner, plain))]

    def target(self, name: str, options: Mapping[str, str]) -> Target:
        provider = provider_named(name)
        owners = tuple(f"{key}." for key in (provider.key, provider.behind) if key)
        own = {k: v for k, v in options.items() if k.startswith(owners) and k not in owners}
        return Target(self, provider.name, options=own)

    def traits(self, target: Target) -> Traits:
        graphs = (value for key, value in target.options.items() if key.endswith(_GRAPHS))
        traits = provider_named(target.provider).traits
        return replace(traits, replays=True) if any(map(is_on, graphs)) else traits

    def runtime(self, hello: Mapping[str, Any]) -> Runtime:
        if release_of(hello["version"]) < releases.OLDEST:
            raise ValueError(f"it has ONNX Runtime {hello['version']}")
        return installation_of(hello).runtime

    def joined(self, first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
        both = dict.fromkeys([*disabled_in(first), *disabled_in(second)])
        return {**first, **second} | ({DISABLED: ",".join(both)} if both else {})

    def cache_key(self, runner: Runner, target: Target, calls: Sequence[Call]) -> object:
        with runner.pool.lease(target) as worker:
            start_provider(worker, target)  # the run will say what is wrong with it
            runtime = worker.usage()[0]
        return settings_of(target, installed(runner, target), calls), variables_of(target), runtime

    def cache_problem(self, runner: Runner, target: Target) -> str:
        own = own_options(target)
        is_openvino = target.traits.name == "openvino" and openvino_device(own) == "CPU"
        if is_openvino and installed(runner, target).lacks_ir:
            return "this wheel lacks OpenVINO's IR frontend, so it never reads one"
        return "its options name a cache of their own" * any("cache" in key for key in own)


_GRAPHS = (".enable_cuda_graph", ".trt_cuda_graph_enable", ".enableGraphCapture")
ORT = OnnxRuntime()
