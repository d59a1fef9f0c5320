"""Language and speech models, run in their loop."""

import json
import shutil
import subprocess
import sys
import wave
import zipfile
from pathlib import Path
from types import SimpleNamespace

import exports
import graphs
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import epaudit
from epaudit import EpauditError
from epaudit.generation.downloads import fetched
from epaudit.inputs.configs import Configs
from epaudit.model.graph import sort

pytest.importorskip("tokenizers", reason="needs the text extra")
PROMPTS = ["w5 w9 w2 w30 w7 w11", "w3 w17"]
ASKED = {"prompt": PROMPTS, "tokens": 6}
SWAPPED = ("Concat<axis=2>(past_key_values$1$key,", "Concat<axis=2>(past_key_values$1$value,")
LATE = (
    "place = Gather(places, position_ids)",
    "one = Min(past, i1)\nlate = Add(position_ids, one)\nplace = Gather(places, late)",
)
UNMASKED = ("Cast<to=9>(attention_mask)", "GreaterOrEqual(attention_mask, i0)")


@pytest.fixture
def folder(tmp_path):
    return exports.saved(tmp_path / "tiny", model=exports.decoder())


def greedy(prompt, count):
    """With no cache, and nothing of epaudit."""
    whole = exports.decoder(cached=False).SerializeToString()
    session = ort.InferenceSession(whole, providers=["CPUExecutionProvider"])
    tokens = [exports.WORDS.index(word) for word in prompt.split()]
    for _ in range(count):
        ids = np.array([tokens])
        feed = {"attention_mask": ids * 0 + 1, "position_ids": np.arange(ids.size)[None]}
        tokens.append(int(session.run(["logits"], feed | {"input_ids": ids})[0][0, -1].argmax()))
    return tuple(tokens[-count:])


@pytest.mark.parametrize("layout", ["one graph", "split", "no cache"])
def test_the_reference_generates_greedily_and_a_healthy_target_agrees(tmp_path, layout):
    models = {
        "one graph": {"model": exports.decoder()},
        "split": {
            "decoder_model": exports.decoder(False),
            "decoder_with_past_model": exports.decoder(),
        },
        "no cache": {"model": exports.decoder(False, gives_cache=False)},
    }
    audit = epaudit.compare(exports.saved(tmp_path / "m", **models[layout]), targets="cpu", **ASKED)
    assert [each.tokens for each in audit.continuations] == [greedy(p, 6) for p in PROMPTS]
    generation = audit.results[0].generation
    assert (audit.exit_code, generation.agreement, generation.compared) == (0, 1, 24)
    assert {"a batch with left padding", "the cache against the whole sequence"} <= set(
        audit.coverage.variations
    )


@pytest.mark.parametrize(
    ("edit", "step", "node"),
    [(SWAPPED, 2, "present.1.key"), (LATE, 2, "late"), (UNMASKED, 1, "real")],
)
def test_a_broken_export_is_located_with_no_second_provider(tmp_path, edit, step, node):
    broken = exports.saved(tmp_path / "m", model=exports.decoder(edit=edit))
    audit = epaudit.compare(broken, targets="cpu", bundle=tmp_path / "b.zip", **ASKED)
    (fault,) = audit.results[0].faults
    assert (audit.exit_code, fault.cause.kind, fault.step) == (1, "export", step)
    assert node in fault.culprit.nodes and len(fault.culprit.nodes) <= 6
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert json.loads(bundle.read("case.json"))["calls"] == ["inputs.npz"]


def test_positions_that_padding_shifts_are_a_warning(tmp_path):
    old = exports.saved(tmp_path / "m", model=exports.decoder(positions=False))
    audit = epaudit.compare(old, targets="cpu", **ASKED)
    assert audit.exit_code == 0 and "takes no position_ids" in audit.warnings[0]


def test_a_provider_that_goes_wrong_late_has_its_step_and_node(folder, standin, tmp_path):
    env = standin(fault="is wrong", op="Softsign", factor=3, when="attention_mask.shape[1] > 8")
    audit = epaudit.compare(folder, targets="cuda:fp32", env=env, **ASKED)
    (result,) = audit.results
    assert (result.verdict, result.faults[0].step, result.binding) == ("diverged", 4, True)
    assert (
        result.generation.curves[0].wrong == (4, 5, 6) and result.generation.curves[1].wrong == ()
    )
    assert "The error at each step" in epaudit.render(audit, "html")


def test_a_wrong_kernel_is_explained_on_one_call(folder, standin):
    env = standin(fault="is wrong", op="Softsign", factor=3)
    result = epaudit.compare(folder, targets="cuda:fp32", env=env, **ASKED).results[0]
    assert result.culprit.nodes in (("bent0",), ("bent1",)) and result.faults[0].step == 1
    flip = result.generation.first_difference
    assert not flip.near_tie and flip.margin > 0 and flip.expected_text != flip.got_text


def test_a_flip_at_a_near_tie_is_noise_and_is_shown(tmp_path):
    model = exports.decoder()
    head = next(each for each in model.graph.initializer if each.name == "head")
    columns = onnx.numpy_helper.to_array(head)
    twins = np.hstack([columns[:, :24], columns[:, :24] * np.float32(1 + 2e-5)])
    head.CopyFrom(onnx.numpy_helper.from_array(twins, "head"))
    audit = epaudit.compare(exports.saved(tmp_path / "m", model=model), targets="cpu:fp16", **ASKED)
    generation = audit.results[0].generation
    assert (audit.exit_code, generation.first_difference.near_tie) == (0, True)
    assert generation.agreement < 1 and 0 < generation.kl < 1e-3
    assert "an answer changed" in audit.conclusion and "a near-tie" in epaudit.render(audit)


def pair():
    first, later = exports.decoder(False, crossing=True), exports.decoder(crossing=True)
    return {"decoder_model": first, "decoder_with_past_model": later}


def test_a_fault_in_the_encoder_is_found_there(tmp_path, standin):
    folder = exports.saved(tmp_path / "m", encoder_model=exports.encoder(), **pair())
    targets = ["cpu", f"cuda:fp32@{standin(fault='is wrong', op='Tanh')}"]
    healthy, wrong = epaudit.compare(folder, targets=targets, **ASKED).results
    assert healthy.verdict.clean and wrong.culprit.nodes == ("last_hidden_state",)


@pytest.mark.parametrize("part", ["encoder_model", "decoder_with_past_model"])
@pytest.mark.parametrize(("lacks", "code"), [([], 0), (["RandomNormalLike"], 3)])
def test_a_random_operator_in_any_graph_must_run(tmp_path, standin, part, lacks, code):
    models = {"encoder_model": exports.encoder(), **pair()}
    nodes = models[part].graph.node
    token = next(node for node in nodes if node.output == ["token"])
    token.output[0] = "plain"
    nodes.append(onnx.helper.make_node("RandomNormalLike", ["plain"], ["noise"], scale=1e-9))
    nodes.append(onnx.helper.make_node("Add", ["plain", "noise"], ["token"]))
    sort(models[part].graph)
    target = f"tensorrt-native:fp32@{standin(tensorrt='10.3.0', lacks=lacks)}"
    folder = exports.saved(tmp_path / "m", **models)
    audit = epaudit.compare(folder, targets=target, quick=True, **ASKED)
    assert (audit.exit_code, "random operators" in audit.results[0].reason) == (code, bool(code))


def test_a_recording_is_heard_at_any_rate(tmp_path):
    pytest.importorskip("soxr", reason="needs the text extra")
    models = pair()
    for model in models.values():  # Whisper has no mask
        del model.graph.input[1]
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.ones((1, 100), int), "encoder_attention_mask")
        )
    config = {"n_samples": 16000, "suppress_tokens": list(range(40))}
    folder = exports.saved(tmp_path / "m", config, encoder_model=exports.listener(), **models)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(200_000) / 9)).astype("<i2").tobytes())
    audit = epaudit.compare(folder, tmp_path / "a.wav", targets="cpu", tokens=4)
    assert audit.exit_code == 0 and min(audit.continuations[0].tokens) >= 40
    assert "only the first 1 s of a.wav" in audit.warnings[0]
    with pytest.raises(EpauditError, match="as sound"):
        epaudit.compare(folder, folder / "config.json", targets="cpu")


def test_the_builders_layout_is_read_from_its_config_and_run_past_its_window(tmp_path):
    folder = exports.saved(tmp_path / "m", model=exports.fused(window=40))
    (folder / "genai_config.json").write_text(json.dumps(exports.GENAI))
    assert (
        "lengths past the window of 40"
        in epaudit.compare(folder, targets="cpu", **ASKED).coverage.not_checked
    )
    audit = epaudit.compare(folder, targets="cpu", deep=True, **ASKED)
    assert audit.exit_code == 0 and audit.results[0].nodes_checked > 0.9
    assert {"a batch with right padding", "a prompt of 37 tokens", "a prompt of 47 tokens"} <= set(
        audit.coverage.variations
    )


def test_a_broken_copy_is_blamed_and_repaired(folder, tmp_path):
    copy = exports.saved(tmp_path / "copy", model=exports.decoder(edit=LATE))
    (fault,) = epaudit.compare(copy, against=folder, targets="cpu", **ASKED).results[0].faults
    assert (fault.blame, fault.step, "late" in fault.culprit.nodes) == ("converter", 2, True)
    assert epaudit.fix(copy, tmp_path / "not", targets="cpu", **ASKED).exit_code == 1
    repair = epaudit.fix(copy, tmp_path / "fixed", against=folder, targets="cpu", **ASKED)
    assert (repair.exit_code, repair.unseen, (tmp_path / "not").exists()) == (0, 1, False)
    again = epaudit.compare(tmp_path / "fixed", targets="cpu", **ASKED)
    assert (again.exit_code, again.continuations[0].tokens) == (0, greedy(PROMPTS[0], 6))


def test_a_loop_is_recorded_and_verified(tmp_path, standin, cli):
    folder = exports.saved(tmp_path / "m", encoder_model=exports.encoder(), **pair())
    env = standin()
    assert cli("record", "m", "--env", env, "-t", "cuda:fp32", "--tokens", "4").returncode == 0
    assert epaudit.verify(tmp_path / "m.epaudit", env=env).upgrade.safe
    env.configure(fault="is wrong", op="Softsign")
    (result,) = epaudit.verify(tmp_path / "m.epaudit", folder, env=env).results
    assert (result.history.change, result.faults[0].step) == ("regression", 1)


def test_an_anonymous_report_has_no_text(folder, standin):
    env = standin(fault="is wrong", op="Softsign", factor=3)
    audit = epaudit.compare(
        folder, targets="cuda:fp32", env=env, anonymize=True, explain=False, **ASKED
    )
    assert audit.results[0].generation.first_difference.step
    assert not any(f"{word} " in audit.to_json() for word in exports.WORDS)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tokens": 500}, "over the model's limit of 400"),
        ({"prompt": ""}, "prompt 1 has no tokens"),
        ({"samples": 3}, "--samples is for one graph"),
        ({"labels": "label"}, "--labels is for one graph"),
        ({"batch": 1}, "--batch is for one graph"),
        ({"tokens": 0}, "--tokens takes 1"),
    ],
)
def test_what_a_loop_cannot_take_is_named(folder, keywords, words):
    with pytest.raises(EpauditError, match=words):
        epaudit.compare(folder, targets="cpu", **keywords)


def test_an_input_that_is_not_understood_is_named(tmp_path):
    odd = exports.saved(tmp_path / "m", model=exports.decoder(edit=("position_ids", "rope_index")))
    with pytest.raises(EpauditError, match=r"'rope_index'.*epaudit run"):
        epaudit.compare(odd, targets="cpu")


def test_without_the_extra_one_message_says_what_to_install(folder):
    script = "import sys; sys.modules['tokenizers'] = None; import epaudit.__main__"
    command = [sys.executable, "-c", script, "compare", folder, "-t", "cpu", "-q"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "epaudit[text]" in done.stderr) == (
        2,
        1,
        True,
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository in the hub's layout. The list is of the files that were downloaded."""
    source, revision, taken = exports.saved(tmp_path / "source"), "ab" * 20, []
    (source / "onnx").mkdir()
    for name in ("model", "model_fp16"):
        path = source / f"onnx/{name}.onnx"
        onnx.save(exports.decoder(), path, save_as_external_data=True, location=f"{name}.onnx_data")
    (source / "config.json").write_text('{"architectures": ["TinyForCausalLM"]}')
    (source / "model.safetensors").touch()

    def download(repository, name, revision):
        target = tmp_path / "hub/models--us--tiny/snapshots" / revision / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            target.write_bytes((source / name).read_bytes())
        taken.append(name)
        return target

    files = [
        SimpleNamespace(rfilename=f.relative_to(source).as_posix()) for f in source.rglob("*.*")
    ]
    client = pytest.importorskip("huggingface_hub", reason="needs the text extra")
    monkeypatch.setattr(
        client, "model_info", lambda *_, **__: SimpleNamespace(sha=revision, siblings=files)
    )
    monkeypatch.setattr(client, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(client, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return taken


def test_the_hub_gives_only_what_is_needed_and_its_revision_is_recorded(hub, tmp_path):
    audit = epaudit.record("hf://us/tiny", tmp_path / "b.epaudit", targets="cpu", tokens=2)
    assert (audit.model.name, audit.model.repository, audit.model.revision) == (
        "tiny",
        "us/tiny",
        "ab" * 20,
    )
    assert set(hub) == {"config.json", "tokenizer.json", "onnx/model.onnx", "onnx/model.onnx_data"}
    assert epaudit.verify(tmp_path / "b.epaudit").upgrade.safe
    shutil.rmtree(tmp_path / "hub")  # a baseline alone starts no download
    with pytest.raises(EpauditError, match=f"--model hf://us/tiny@{'ab' * 20}/onnx$"):
        epaudit.verify(tmp_path / "b.epaudit")
    assert epaudit.verify(tmp_path / "b.epaudit", f"hf://us/tiny@{'ab' * 20}/onnx").upgrade.safe
    with pytest.raises(EpauditError, match=r"did you mean onnx/model_fp16\.onnx"):
        epaudit.compare(Path("hf://us/tiny/onnx/model_f16.onnx"))


def test_prompts_that_are_generated_side_by_side_give_the_same(folder, monkeypatch):
    monkeypatch.setattr("epaudit.backends.runner.Runner.abreast", lambda *_: 2)
    prompts = [*PROMPTS, "w8 w1 w4"]
    audit = epaudit.compare(folder, targets="cpu", prompt=prompts, tokens=6)
    assert [each.tokens for each in audit.continuations] == [greedy(p, 6) for p in prompts]
    assert audit.exit_code == 0


def test_weights_in_the_hubs_shared_store_are_brought_beside_their_model(hub, tmp_path):
    folder = fetched(Path("hf://us/tiny"))
    for number, name in enumerate(("model.onnx", "model.onnx_data")):
        (blob := tmp_path / f"hub/blobs/{number:02}/hash").parent.mkdir(parents=True)
        try:
            (folder / name).symlink_to((folder / name).rename(blob))
        except OSError:
            pytest.skip("this user may not make links")
    assert epaudit.compare("hf://us/tiny", targets="cpu", tokens=2).exit_code == 0
    assert blob.read_bytes() == (folder / "model.onnx_data").read_bytes()


def test_offline_the_hubs_cache_answers(hub, monkeypatch):
    online = fetched(Path("hf://us/tiny"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delattr("huggingface_hub.model_info")
    assert fetched(Path("hf://us/tiny")) == online
    with pytest.raises(EpauditError, match="HF_HUB_OFFLINE"):
        fetched(Path("hf://us/tiny@other"))


@pytest.mark.parametrize("revision", ["refs/pr/3", "refs%2Fpr%2F3"])
def test_a_pull_request_is_a_revision(hub, monkeypatch, revision):
    asked, client = [], pytest.importorskip("huggingface_hub")
    info = client.model_info
    monkeypatch.setattr(client, "model_info", lambda _, revision: asked.append(revision) or info())
    file = fetched(Path(f"hf://us/tiny@{revision}/onnx/model.onnx"))
    assert (asked, file.name) == (["refs/pr/3"], "model.onnx")


def test_a_tokenizer_is_fetched_when_a_text_needs_it(hub):
    audit = epaudit.compare("hf://us/tiny/onnx/model.onnx", [{"input_ids": [[1]]}], targets="cpu")
    assert (audit.exit_code, "tokenizer.json" in hub) == (0, False)
    file = Configs([fetched(Path("hf://us/tiny/onnx/model.onnx"))]).find("tokenizer.json")
    assert (file.is_file(), hub[-1]) == (True, "tokenizer.json")


def test_a_folder_of_variants_alone_is_run_as_a_loop(tmp_path):
    models = {"model_q4": exports.decoder(), "model_uint8": exports.decoder()}
    audit = epaudit.compare(exports.saved(tmp_path / "js", **models), targets="cpu", quick=True)
    assert (audit.model.graphs, len(audit.continuations)) == (("model_q4.onnx",), 3)
    assert "model_uint8.onnx" in audit.coverage.not_checked


def with_a_state(step):
    """Each token is mixed with the one before it, which a cache of fixed size holds."""
    lines = f"""word = Gather(words, input_ids)
        places_now = Gather<axis=1>(attention_mask, now) flat_now = Cast<to=1>(places_now)
        third = Add(a1, a1) is_real = Unsqueeze(flat_now, third) own = Mul(word, is_real)
        both = Concat<axis=1>(past_conv$0, own)
        back = Neg(a1) zero = Sub(a1, a1) end = Shape<start=1, end=2>(both)
        before = Slice(both, zero, back, a1)
        present_conv$0 = Slice(both, {step}, a1)
        token = Add(own, before)"""
    model = exports.decoder(edit=("token = Gather(words, input_ids)", lines))
    for values, name in (
        (model.graph.input, "past_conv.0"),
        (model.graph.output, "present_conv.0"),
    ):
        values.append(onnx.helper.make_tensor_value_info(name, 1, ["batch", 1, "hidden_size"]))
    return model


@pytest.mark.parametrize(("kept", "code"), [("back, end", 0), ("zero, a1", 1)])
def test_a_state_of_fixed_size_is_carried_and_checked(tmp_path, kept, code):
    config = {"text_config": {"hidden_size": exports.WIDTH}}
    folder = exports.saved(tmp_path / "hybrid", config, model=with_a_state(kept))
    audit = epaudit.compare(folder, targets="cpu", prompt="w3 w5", tokens=4)
    assert (audit.exit_code, audit.results[0].generation.compared > 0) == (code, True)


def test_a_separate_graph_of_embeddings_is_part_of_the_loop(tmp_path, standin):
    decoder = exports.decoder(edit=("Gather(words, input_ids)", "Identity(inputs_embeds)"))
    embeds = ["batch", "length", exports.WIDTH]
    decoder.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("inputs_embeds", 1, embeds))
    decoder.graph.node[0].input[0] = "inputs_embeds"
    text = """(int64[batch, length] input_ids) => (float[batch, length, 16] inputs_embeds) {
        token = Gather(words, input_ids) back = Neg(token) inputs_embeds = Neg(back) }"""
    embedding = graphs.model(text, words=graphs.normal(48, exports.WIDTH))
    config = {"text_config": {"sliding_window": 300}}
    models = {"decoder_model_merged_q4": decoder, "embed_tokens_q4": embedding}
    folder = exports.saved(tmp_path / "multimodal", config, **models)
    audit = epaudit.compare(folder, targets="cpu", prompt=PROMPTS[0], tokens=4)
    assert (audit.exit_code, audit.continuations[0].tokens) == (0, greedy(PROMPTS[0], 4))
    assert "lengths past the window of 300" in audit.coverage.not_checked
    env = standin(fault="is wrong", op="Neg", factor=2)
    assert epaudit.compare(folder, targets="cuda:fp32", env=env, tokens=2).exit_code == 1
