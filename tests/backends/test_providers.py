"""What epaudit asks of CUDA and TensorRT, seen by a stand-in."""

import graphs
import pytest

import epaudit
from epaudit.backends.ort.providers import Request, known_provider

H100, V100 = ("H100", (9, 0)), ("V100", (7, 0))


def opened(layers, env, target, **keywords):
    audit = epaudit.compare(layers, targets=target, env=env, explain=False, **keywords)
    assert audit.exit_code == 0
    return dict(env.sessions[-1]["providers"]), env.sessions[-1]["tf32"]


@pytest.mark.parametrize(
    ("target", "inherited", "option", "variable"),
    [("cuda:fp32", "1", "0", "0"), ("CUDAExecutionProvider:TF32", "0", "1", None)],
)
def test_tf32_is_set_both_ways_over_what_is_inherited(
    layers, standin, nvml, monkeypatch, target, inherited, option, variable
):
    nvml(H100)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", inherited)
    providers, seen = opened(layers, standin(), target)
    assert (providers["CUDAExecutionProvider"], seen) == ({"use_tf32": option}, variable)


def test_a_release_without_use_tf32_gets_only_the_variable():

    cuda = known_provider("cuda")
    assert cuda.options(Request("fp32", (1, 17), False, {})) == {}
    assert cuda.variables("fp32") == {"NVIDIA_TF32_OVERRIDE": "0"}


def test_tensorrt_gets_profiles_over_all_samples_and_cuda_behind_it(layers, standin):
    keywords = {"dims": {"batch": [4, 1, 9]}, "options": {"tensorrt.device_id": 0}}
    providers, variable = opened(layers, standin(), "tensorrt:fp16", **keywords)
    tensorrt, cuda, _ = providers.values()
    assert [name.removesuffix("ExecutionProvider") for name in providers] == [
        "Tensorrt",
        "CUDA",
        "CPU",
    ]
    assert (tensorrt["trt_profile_min_shapes"], tensorrt["trt_profile_max_shapes"]) == (
        "x:1x16",
        "x:9x16",
    )
    assert (tensorrt["trt_fp16_enable"], variable) == ("True", "0")
    assert cuda == {"use_tf32": "0", "device_id": "0"}


def test_tensorrt_bf16_is_a_flag_of_its_own(layers, standin, nvml):
    nvml(H100)
    tensorrt = opened(layers, standin(), "trt:bf16")[0]["TensorrtExecutionProvider"]
    assert (tensorrt["trt_bf16_enable"], tensorrt["trt_fp16_enable"]) == ("True", "False")


@pytest.mark.parametrize(
    ("gpu", "keywords", "expected"),
    [
        (H100, {}, "fp32 tf32"),
        (V100, {}, "fp32"),
        (H100, {"tf32": False, "fp16": True}, "fp32 fp16"),
        (H100, {"tf32": True}, "tf32"),
    ],
)
def test_precisions_follow_the_gpu_and_the_flags(layers, standin, nvml, gpu, keywords, expected):
    nvml(gpu)
    audit = epaudit.compare(layers, targets="cuda", env=standin(), explain=False, **keywords)
    assert " ".join(result.precision for result in audit.results) == expected
    assert len(audit.distances) == len(audit.results) - 1


@pytest.mark.parametrize("target", ["cuda:tf32", "tensorrt:bf16"])
def test_a_precision_that_the_gpu_lacks_is_skipped(layers, standin, nvml, target):
    nvml(V100)
    audit = epaudit.compare(layers, targets=target, env=standin())
    assert (audit.results[0].verdict, audit.exit_code) == ("skipped", 3)


@pytest.mark.parametrize(
    ("target", "option", "words"),
    [
        ("cuda:fp32", {"cuda.nonsense": 1}, "cuda refuses -O nonsense=1"),
        ("tensorrt:fp32", {"tensorrt.trt_sparsity_enable": 1}, "should be 'True' or 'False'"),
        ("cpu", {"cuda.device_id": 1}, "no target runs on that provider"),
    ],
)
def test_an_option_that_is_refused_is_an_error(layers, standin, target, option, words):
    with pytest.raises(epaudit.EpauditError, match=words):
        epaudit.compare(layers, targets=target, env=standin(), options=option)


def test_harmless_tf32_is_named_with_its_switch_and_its_onset(layers, standin, nvml):
    nvml(H100)
    audit = epaudit.compare(
        layers, targets="cuda:tf32", env=standin(from_size=512), dims={"batch": [8, 16, 32, 64]}
    )
    (result,) = audit.results
    assert (result.verdict, result.cause.kind, result.cause.onset) == ("noise", "tf32", "batch=32")
    assert "use_tf32" in result.cause.fix
    assert not result.outputs[0].patterns


def test_tf32_under_the_name_of_fp32_is_a_fault(layers, standin):
    audit = epaudit.compare(
        layers, targets="cuda:fp32", env=standin(), options={"cuda.use_tf32": 1}
    )
    assert (audit.results[0].verdict, audit.results[0].cause.kind) == ("diverged", "tf32")


class TestEngineCaches:
    def audit(self, model, env, **keywords):
        return epaudit.compare(model, targets="tensorrt:fp32", env=env, **keywords)

    def test_a_second_audit_skips_the_build_and_other_weights_do_not(
        self, tmp_path, standin, monkeypatch
    ):
        monkeypatch.setenv("EPAUDIT_CACHE_DIR", str(tmp_path / "cache"))
        env, used = standin(), []
        for seed in (0, 0, 5):
            (result,) = self.audit(graphs.saved(tmp_path, graphs.layers(seed)), env).results
            assert result.verdict.clean
            used.append(result.cache.used)
        assert used == [False, True, False]

    def test_a_damaged_engine_of_our_own_is_no_fault_of_the_target(
        self, tmp_path, layers, standin, monkeypatch
    ):
        monkeypatch.setenv("EPAUDIT_CACHE_DIR", str(tmp_path / "cache"))
        env = standin()
        self.audit(layers, env)
        next(tmp_path.glob("cache/engines/*/*.engine")).write_bytes(b"cut short")
        assert self.audit(layers, env).exit_code == 0

    def test_a_damaged_timing_cache_is_none_either(self, tmp_path, layers, standin, monkeypatch):
        monkeypatch.setenv("EPAUDIT_CACHE_DIR", str(tmp_path / "cache"))
        env = standin()
        self.audit(layers, env)
        next(tmp_path.glob("cache/engines/*/*.timing")).write_bytes(b"cut short")
        (result,) = self.audit(layers, env).results
        assert result.verdict.clean and result.cache.used

    def test_a_stale_cache_is_the_cause_and_is_left_alone(self, tmp_path, layers, standin):
        (cache := tmp_path / "engines").mkdir()
        stale = graphs.saved(cache, graphs.layers(seed=5), "model.engine").read_bytes()
        fresh, cached = self.audit(layers, standin(), engine_cache=cache).results
        assert fresh.verdict.clean
        assert (cached.verdict, cached.cache.used, cached.cause.kind) == (
            "diverged",
            True,
            "stale-cache",
        )
        assert [file.read_bytes() for file in cache.iterdir()] == [stale]

    def test_a_cache_for_other_settings_is_not_a_pass(self, tmp_path, layers, standin):
        (cache := tmp_path / "engines").mkdir()
        graphs.saved(cache, graphs.layers(), "model_fp16.engine")
        audit = self.audit(layers, standin(), engine_cache=cache)
        assert (audit.results[1].verdict, audit.exit_code) == ("skipped", 3)

    def test_an_empty_folder_checks_cold_against_warm(self, tmp_path, layers, standin):
        (cache := tmp_path / "engines").mkdir()
        audit = self.audit(layers, standin(), engine_cache=cache)
        assert (audit.results[1].cache.kind, audit.results[1].cache.used) == ("warm", True)
        assert (audit.distances[0].relative_error, audit.exit_code) == (0, 0)
        assert not list(cache.iterdir())


def test_one_worker_and_one_timing_cache_serve_all_of_tensorrts_builds(layers, standin):
    env = standin(rounds=True)
    audit = epaudit.compare(layers, targets="tensorrt", tf32=False, fp16=True, env=env, fresh=True)
    placeholder, *builds = (session["providers"][0][1] for session in env.sessions)
    assert len(builds) == sum(result.builds for result in audit.results) == 3
    assert len({session["pid"] for session in env.sessions}) == 1
    assert "trt_profile_max_shapes" not in placeholder
    for key in ("trt_timing_cache_path", "trt_profile_max_shapes"):
        assert len({options[key] for options in builds}) == 1


def test_a_long_build_says_for_how_long(layers, standin, monkeypatch):
    monkeypatch.setattr("epaudit.base.progress._FIRST_SAID", 1)
    steps, env = [], standin(builds_in=1.5)
    epaudit.compare(layers, targets="tensorrt:fp32", env=env, fresh=True, progress=steps.append)
    assert "  building an engine, for 1 s now" in steps


def test_tensorrts_worker_is_kept_where_its_peak_memory_cannot_be_reset(layers, standin):
    env = standin(keeps_peak=True)
    audit = epaudit.compare(layers, targets="tensorrt", tf32=False, fp16=True, env=env, quick=True)
    assert len({session["pid"] for session in env.sessions}) == 1
    assert sorted(bool(result.cost.host_memory) for result in audit.results) == [False, True]


def test_the_first_session_in_a_worker_has_tensorrts_plugins(layers, standin):
    env, option = standin(), {"tensorrt.trt_extra_plugin_lib_paths": "ours.so"}
    opened(layers, env, "tensorrt:fp32", options=option)
    assert env.sessions[0]["providers"][0][1]["trt_extra_plugin_lib_paths"] == "ours.so"
