"""Puts a separate graph of embeddings in front of the decoder that takes its output."""

from epaudit.base import replace
from epaudit.model import graph
from epaudit.model.load import Model
from epaudit.model.opsets import at_opset

EMBEDDING = "embed_tokens"


def with_embedding(decoder: Model, embedding: Model) -> Model:
    """One graph that takes tokens, and so is run by the loop like any other.

    No file holds it: its `path` is still the decoder's.
    """
    whole = graph.copy_of(decoder.editable_graph())
    front = graph.copy_of(at_opset(embedding.editable_graph(), graph.opset(whole)))
    main, fed = whole.graph, graph.fed_names(whole.graph)
    made = {value.name for value in front.graph.output}
    shared = made.union(graph.fed_names(front.graph)).intersection(fed)
    clashing = graph.defined(front.graph) & graph.all_names(main) - shared
    graph.rename(front.graph, {name: f"{name}~0" for name in clashing})
    inputs = [value for value in front.graph.input if value.name not in shared]
    inputs += [value for value in main.input if value.name not in made]
    main.ClearField("input")
    main.input.extend(inputs)
    main.initializer.extend(front.graph.initializer)
    graph.set_nodes(main, [*front.graph.node, *main.node])
    graph.name_nodes_apart(main)
    domains = {each.domain for each in whole.opset_import}
    whole.opset_import.extend(each for each in front.opset_import if each.domain not in domains)
    files = (*decoder.data_files, embedding.path, *embedding.data_files)
    return replace(decoder, proto=whole, data_files=files)
