"""Edits a graph so that the CPU provider gets wrong what TensorRT 8.6 was seen to get wrong."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LOG = Path(__file__).parents[1] / "data/logs/tensorrt-8.6.0-warnings.txt"
INT64_WARNING = LOG.read_text().splitlines()[0]


def misread(path, sees_constants=True):
    """The edited model, the names of its fused layers, and what the parser would log.

    ONNX Runtime makes a weight of each Constant before its provider sees it.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, nodes, layers = model.graph, [], []
    declared = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in declared}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    outputs = {value.name for value in graph.output}
    made_by = {name: node for node in graph.node for name in node.output}

    # One Gather has all of a graph compiled as one layer, even its parts that share nothing.
    is_compiled = any(node.op_type == "Gather" for node in graph.node)

    def then(node, op, *more, **attributes):
        """A further node on its result."""
        name = node.output[0]
        node.output[0] = own = f"{name} {len(nodes)}"
        nodes.append(helper.make_node(op, [own, *more], [name], **attributes))
        return nodes[-1]

    def constant(value):
        graph.initializer.append(numpy_helper.from_array(np.float32(value), f"by {len(nodes)}"))
        return graph.initializer[-1].name

    for node in graph.node:
        nodes.append(node)
        op, kind = node.op_type, types.get(node.output[0])
        if op == "LayerNormalization" and node.input[0] in outputs:
            raise RuntimeError("TensorRT EP failed to create engine from network")
        if op == "ScatterND":
            del node.attribute[:]
        elif op == "Constant" and sees_constants and node.attribute[0].name == "value_int":
            node.attribute[0].i = 0
        elif op == "NonMaxSuppression":
            bounds = ([0], [5000])
            graph.initializer.extend(
                numpy_helper.from_array(np.array(each), f"bound {each}") for each in bounds
            )
            last = then(node, "Slice", *(f"bound {each}" for each in bounds))
            rows = then(last, "Gather", "by score").input[0]  # of a batch of one
            nodes[-1:-1] = [
                helper.make_node("GatherND", [node.input[1], rows], ["their scores"]),
                helper.make_node("Shape", ["their scores"], ["how many"]),
                helper.make_node("TopK", ["their scores", "how many"], ["sorted", "by score"]),
            ]
        elif op == "ReduceMean":
            del node.input[1:]
        elif op == "ReduceLogSumExp":
            nodes[-1:] = [helper.make_node("Exp", node.input[:1], [f"exp {len(nodes)}"]), node]
            node.input[0] = nodes[-2].output[0]
            node.op_type = "ReduceL1"
            then(node, "Log")
        elif op == "Mul" and kind == TensorProto.INT64:
            then(then(node, "Cast", to=TensorProto.INT32), "Cast", to=kind)
        elif op in ("Softmax", "Add", "Transpose") and kind == TensorProto.DOUBLE:
            then(then(node, "Cast", to=TensorProto.FLOAT), "Cast", to=kind)
        elif op == "MatMul" and kind == TensorProto.DOUBLE:  # to TF32's bits, at any precision
            cut = [helper.make_node("Cast", node.input[:1], ["short"], to=TensorProto.FLOAT16)]
            nodes[-1:-1] = [*cut, helper.make_node("Cast", ["short"], ["long"], to=kind)]
            node.input[0] = "long"
        elif op == "Pow" and kind == TensorProto.FLOAT16 and node.output[0] in outputs:
            # It drops the casts around any other value, as the CPU provider does.
            wide = then(then(node, "Cast", to=TensorProto.FLOAT), "Mul", constant(2.0**112))
            then(then(wide, "Mul", constant(2.0**-112)), "Cast", to=kind)
        elif op == "Mul" and is_compiled and outputs.isdisjoint(node.input):
            makers = [made_by[name] for name in node.input if name in made_by]
            if [maker.op_type for maker in makers] == ["Gemm", "Gemm"]:
                layers.append(f"{{ForeignNode[{makers[0].name}...{node.name}]}}")
                then(node, "Mul", constant(1.5))
    edited = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.MergeFrom(edited)
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    return model.SerializeToString(), layers, INT64_WARNING * (TensorProto.INT64 in types.values())
