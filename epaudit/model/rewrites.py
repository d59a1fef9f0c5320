"""An edit that can be made to a model and to any cut of it, with the words for it."""

from collections.abc import Callable, Collection, Mapping

from msgspec import Struct
from onnx import ModelProto, NodeProto, ValueInfoProto

from epaudit.base import listed
from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.signature import Slot

Dtypes = Mapping[str, str]
# Adds the nodes that stand for one, and names the value that they give. None leaves it alone.
Form = Callable[[Builder, NodeProto, str], str | None]


class Rewrite(Struct, frozen=True):
    """`edit` takes a graph, and the types of its values."""

    words: str
    edit: Callable[[ModelProto, Dtypes], ModelProto]
    scaled: tuple[str, ...] = ()  # the values that it has brought within fp16's range


def in_form(words: str, op: str, form: Form) -> Rewrite:
    """Every node of one operator in another form. That is given the type of its first input."""

    def edit(model: ModelProto, dtypes: Dtypes) -> ModelProto:
        build = Builder(model, "fixed")
        for scope in reversed(list(graph.all_graphs(build.model.graph))):
            build.nodes = []
            for node in scope.node:
                build.owner = graph.label(node)
                dtype = node.op_type == op and dtypes.get(node.input[0])
                if dtype and form(build, node, dtype):
                    build.nodes[-1].output[0] = node.output[0]
                else:
                    build.nodes.append(node)
            graph.set_nodes(scope, build.nodes)
        return build.model

    return Rewrite(words, edit)


def exposing(values: Collection[str]) -> Rewrite:
    """A runtime cannot fuse away what it must hand out."""

    def edit(model: ModelProto, dtypes: Dtypes) -> ModelProto:
        main = (copy := graph.copy_of(model)).graph
        inner = graph.producers(main.node).keys() - {value.name for value in main.output}
        for name in (each for each in values if each in inner):
            main.output.append(
                Slot(name, dtypes[name], None).value_info()
                if name in dtypes
                else ValueInfoProto(name=name)
            )
        return copy

    return Rewrite(f"make {listed(values)} an output too", edit)
