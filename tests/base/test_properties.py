"""Seeded properties of the judge's arithmetic, of graph cutting and of the array transport."""

from types import SimpleNamespace
from typing import get_args

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import helper
from onnx.reference import ReferenceEvaluator
from standins.targets import CPU, target_of

from epaudit.backends import Call, Run, Runner, Workload, read_values
from epaudit.backends.worker import wire
from epaudit.base import replace
from epaudit.base.subsets import minimise, salvaged
from epaudit.judge.description import described
from epaudit.judge.envelope import Draw
from epaudit.judge.excess import Floor, Moved, continuous_excess, discrete_excess
from epaudit.judge.judgement import judge_calls
from epaudit.judge.spread import flatten, identical, measure
from epaudit.model.cutting import Cutter
from epaudit.model.signature import Slot
from epaudit.model.values import dtype_of, type_code
from epaudit.records import THRESHOLD, Rounding

FLOOR = Floor(2.0**-20)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)
seeds = st.integers(0, 2**32)


def spread(first, second):
    return measure(flatten(np.asarray(first)), flatten(np.asarray(second)))


@st.composite
def outputs(draw):
    shape = draw(st.sampled_from([(), (1,), (7,), (9, 5), (2, 3, 8, 8), (3, 30_000)]))
    return np.asarray(
        np.random.default_rng(draw(seeds)).normal(size=shape) * 10.0 ** draw(st.integers(-30, 200))
    )


@given(arrays.arrays(arrays.floating_dtypes(endianness="="), shapes))
def test_an_output_never_differs_from_itself(array):
    found = spread(array, array.copy())
    assert (found.differing, found.nonfinite, continuous_excess(found, [], FLOOR).ratio) == (
        0,
        0,
        0,
    )


@given(outputs(), seeds)
def test_one_rounding_of_each_value_is_noise(array, seed):
    wobble = np.random.default_rng(seed).uniform(-1, 1, array.shape) * FLOOR.relative
    assert continuous_excess(spread(array, array * (1 + wobble)), [], FLOOR).ratio < 1.001


@given(outputs(), seeds)
def test_one_wrong_value_is_found_wherever_it_is(array, seed):
    wrong, position = array.copy(), seed % array.size
    wrong.flat[position] += 1e-4 * np.abs(array).max()
    found = spread(array, wrong)
    assert found.worst == position
    assert continuous_excess(found, [], FLOOR).ratio > THRESHOLD


@given(outputs(), seeds)
def test_an_error_like_the_envelope_is_noise_and_a_hundred_times_it_is_not(array, seed):
    error = np.random.default_rng(seed).choice([-1e-3, 1e-3], array.shape) * np.abs(array).max()
    moves = [Moved(spread(array, array - error), 1.0)]
    assert continuous_excess(spread(array, array + error), moves, FLOOR).ratio < 1.001
    assert continuous_excess(spread(array, array + 100 * error), moves, FLOOR).ratio > 99


@given(arrays.arrays(arrays.integer_dtypes(endianness="="), st.integers(1, 50)), seeds)
def test_any_changed_integer_is_a_fault_unless_rounding_moves_it(array, seed):
    wrong = array.copy()
    wrong[seed % array.size] ^= 1
    found = spread(array, wrong)
    assert discrete_excess(found, [Moved(spread(array, array), 1.0)]).ratio == np.inf
    assert discrete_excess(found, [Moved(found, 1.0)]).ratio == 1


@st.composite
def related_outputs(draw):
    """Two sets of arrays. The second has parts of the first, shuffled, or anything at all."""
    kinds = st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?", "c8"])
    anything = kinds.flatmap(lambda kind: arrays.arrays(kind, shapes))
    random, expected, got = np.random.default_rng(draw(seeds)), {}, {}
    for name in "abc"[: draw(st.integers(1, 3))]:
        ranked = np.sort(random.random((6, 6)).round(draw(st.integers(1, 6))), None)[::-1]
        expected[name] = shuffled = draw(anything | st.just(ranked.reshape(6, 6)))
        for axis in range(shuffled.ndim):
            shuffled = random.permutation(shuffled, axis) if draw(st.booleans()) else shuffled
        got[name] = draw(st.just(shuffled) | st.just(shuffled) | anything)
    return expected, got


@settings(max_examples=400)
@given(related_outputs(), st.sampled_from(get_args(Rounding)), st.lists(st.booleans(), min_size=7))
def test_judging_never_raises_and_needs_no_runtime(tmp_path_factory, outputs, rounding, traits):
    folder, call = tmp_path_factory.getbasetemp(), Call(())
    precision = rounding.removesuffix(" sums")
    runs = []
    for name, values in zip(("expected", "got"), outputs, strict=True):
        wire.write(folder / name, values)
        target = replace(CPU, precision=precision)
        runs.append(Run(target, Workload((call,)), (folder / name,)))
    names = "ranks", "selects", "computes", "approximates", "jumps", "jumps_once", "has a draw"
    kinds = dict(zip(names, traits, strict=False))
    draw = Draw(folder / "expected", folder / "got") if kinds["has a draw"] else None
    drawn = {"draw": lambda *_: draw, "glance": lambda *_: draw and draw.moved}
    drawn |= {"runner": None, "network": SimpleNamespace(proto=None)}
    judgement = judge_calls(*runs, SimpleNamespace(**kinds, **drawn, choices={}))
    results = described(runs[0], judgement, pictures=True)
    assert [result.name for result in results] == list(outputs[0])
    same = all(identical(outputs[0][name], outputs[1][name]) for name in outputs[0])
    assert (judgement.verdict == "identical") == same


def test_a_run_is_a_value_that_can_be_replayed(tmp_path, layers):
    wire.write(tmp_path / "inputs", {"x": np.ones((2, 16), np.float32)})
    target = target_of(layers, session={"intra_op_num_threads": "1"}, binding=True)
    with Runner(60) as runner:
        run = runner.run(target, Workload((Call((tmp_path / "inputs",)),) * 2, 2))
        again = runner.run(run.target, run.workload)
        assert again.outputs[0].read_bytes() == run.outputs[1].read_bytes()


@given(st.integers(1, 200), st.sets(st.integers(0, 199), min_size=1, max_size=4))
def test_minimising_keeps_exactly_what_is_needed(count, wanted):
    needed = {item % count for item in wanted}
    assert set(minimise(range(count), lambda kept: needed <= set(kept))) == needed


@st.composite
def random_graphs(draw):
    """With constants, forks, unnamed nodes, and branches that capture outer values."""
    names, nodes = ["x", "w"], []
    for number in range(draw(st.integers(1, 12))):
        first, second = (draw(st.sampled_from(names)) for _ in range(2))
        op = draw(st.sampled_from(["Add", "Sub", "Max", "If"]))
        if op == "If":
            then, otherwise = (
                helper.make_graph(
                    [helper.make_node("Neg", [name], [f"{side}{number}"])],
                    side,
                    [],
                    [helper.make_tensor_value_info(f"{side}{number}", 1, [3])],
                )
                for side, name in (("then", first), ("else", second))
            )
            nodes.append(
                helper.make_node(
                    op, ["yes"], [f"v{number}"], then_branch=then, else_branch=otherwise
                )
            )
        else:
            nodes.append(helper.make_node(op, [first, second], [f"v{number}"]))
        names.append(f"v{number}")
    weights = [
        helper.make_tensor("w", 1, [3], [1, -2, 3]),
        helper.make_tensor("yes", 9, [], [True]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [3]) for name in ("x", names[-1]))
    return helper.make_model(
        helper.make_graph(nodes, "g", [x], [y], weights),
        opset_imports=[helper.make_opsetid("", 17)],
    )


@given(random_graphs(), st.data())
def test_any_cut_is_valid_and_computes_what_the_whole_does(model, data):
    cutter, made = Cutter(model), [node.output[0] for node in model.graph.node]
    chosen = data.draw(st.sets(st.integers(0, len(made) - 1), min_size=1))
    values = {"x": np.float32([0.5, 4, -1])}
    values |= dict(zip(made, ReferenceEvaluator(model).run(made, values), strict=True))
    wanted = [made[index] for index in chosen]
    cut = cutter.cut(chosen, {name: Slot(name, "float32", (3,)) for name in made}, wanted)
    onnx.checker.check_model(cut)
    assert all(value.name in cutter.variable for value in cut.graph.input)
    got = ReferenceEvaluator(cut).run(
        None, {value.name: values[value.name] for value in cut.graph.input}
    )
    assert all(np.array_equal(value, values[name]) for name, value in zip(wanted, got, strict=True))


@pytest.fixture(scope="module")
def run_once():
    def run(model, values):
        target = target_of(runner.store.save(model), unoptimised=True)
        done = runner.run(target, Workload((Call((runner.save(values),)),)))
        return read_values(done.succeeded().outputs)

    with Runner(60) as runner:
        yield run


@st.composite
def tensors(draw):
    name = draw(
        st.sampled_from(
            [
                "float32",
                "float16",
                "int64",
                "uint8",
                "bool",
                "string",
                "bfloat16",
                "float8_e4m3fn",
                "float8_e5m2",
            ]
        )
    )
    if name == "string":
        return draw(arrays.arrays(object, shapes, elements=st.text(max_size=5)))
    if name in wire.FOREIGN:
        return draw(arrays.arrays(wire.container(name), shapes)).view(dtype_of(name))
    return draw(arrays.arrays(name, shapes)).T


@settings(max_examples=120)
@given(st.text(min_size=1).filter(lambda name: "\0" not in name), tensors())
def test_a_tensor_comes_back_from_a_worker_bit_for_bit(run_once, name, array):
    code = type_code("string" if array.dtype == object else array.dtype.name)
    x, y = (helper.make_tensor_value_info(n, code, None) for n in (name, name + "'"))
    graph = helper.make_graph([helper.make_node("Identity", [x.name], [y.name])], "g", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    (got,) = run_once(model, {name: array}).values()
    assert identical(array, got)


@given(st.sampled_from(["int4", "uint4"]), st.lists(st.integers(0, 7), min_size=1, max_size=9))
def test_packed_integers_arrive_and_leave_in_order(run_once, name, numbers):
    array, code = np.array(numbers).astype(dtype_of(name)), type_code(name)
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=1),
        helper.make_node("Cast", ["wide"], ["y"], to=code),
    ]
    x, wide, y = (
        helper.make_tensor_value_info(n, c, None)
        for n, c in (("x", code), ("wide", 1), ("y", code))
    )
    model = helper.make_model(
        helper.make_graph(nodes, "g", [x], [wide, y]),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21)],
    )
    got = run_once(model, {"x": array})
    assert got["wide"].tolist() == got["y"].astype(int).tolist() == numbers


def test_sequences_maps_and_absent_values_survive_a_file(tmp_path):
    values = {
        "list": [np.arange(3), np.zeros((0, 2))],
        "maps": [{"a": 1.5}, {7: 2.0}],
        "none": None,
    }
    wire.write(tmp_path / "values", values)
    assert repr(read_values(tmp_path / "values")) == repr(values)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_tensor_is_its_readers_own(tmp_path, dtype):
    """It is mapped, here from an odd offset."""
    large = np.resize(np.arange(251).astype(dtype_of(dtype)), (3, 3 << 20))
    stored = wire.Bits(dtype, large.view("uint16")) if dtype in wire.FOREIGN else large
    wire.write(file := tmp_path / "values", {"odd": np.ones(3, bool), "large": [stored]})
    read_values(file)["large"][0][:] = 0
    (again,) = read_values(file)["large"]
    file.unlink()
    assert type(again) is np.ndarray
    assert identical(large, again)
    assert measure(flatten(large), flatten(again)).differing == 0


@given(st.integers(0, 20), st.sets(st.integers(0, 20)))
def test_only_the_bad_items_of_a_batch_are_lost(count, bad):
    def squares(some):
        return None if bad.intersection(some) else {item: item**2 for item in some}

    right = {item: item**2 for item in range(count) if item not in bad}
    assert salvaged(squares, list(range(count))) == right
