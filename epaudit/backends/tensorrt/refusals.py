"""Tells why TensorRT's parser does not take a model, without the parser's own source code."""

import re

import onnx
from onnx import ModelProto

from epaudit.backends.run import Failure
from epaudit.backends.tensorrt.flags import NAME
from epaudit.base import replace
from epaudit.model import graph

# Where the words for people are: in an assertion, in the builder's error, or after a condition.
_WORDS = (
    r'(?:&& |!)"(.+)"',
    r"Error Code \d+: [\w ]+ \((.+?)(?: In \w+ at /|\)$|\) \[)",
    r"^(?:Assertion failed: )?(?:\(.+?\)|\S+(?: == \S+)?): (?=[A-Z0-9])(.+)",
    r"^(?:Assertion failed: |Invalid Node - \S+ )*(.*)",
)
# For an operator that it lacks, TensorRT 8 looks for a plugin. Later ones fail a bare assertion.
_LACKS = re.compile(r"plugin|^false$", re.I)


def refusal(failure: Failure, model: ModelProto) -> Failure:
    """TensorRT has no other provider behind it. It is not wrong, but it cannot be checked."""
    position, _, said = failure.message.partition(" ")
    logged = re.search(r'While parsing node number \d+ \[\S+ -> "(.*)"\]', failure.log)
    nodes = [n for n in graph.all_nodes(model.graph) if logged and logged[1] in n.output]
    nodes += model.graph.node[int(position) :][:1] if int(position) >= 0 else []
    what = f"the node {graph.label(nodes[0])} ({nodes[0].op_type})" if nodes else "the model"
    found = next(filter(None, (re.search(pattern, said) for pattern in _WORDS)))
    reason = found[1].replace('" "', "")
    fix = "write it in another way, or give -t tensorrt, which leaves such nodes to CUDA"
    if _LACKS.search(reason) and nodes and onnx.defs.has(nodes[0].op_type, nodes[0].domain):
        reason = "it does not have this operator"
    elif _LACKS.search(reason):
        fix = f"give its plugin as -O {NAME}.staticPlugins=LIBRARY, or {fix}"
    message = f"TensorRT's parser refuses {what}: {reason}"
    return replace(failure, stage="start", kind="Skip", message=message, fix=fix)
