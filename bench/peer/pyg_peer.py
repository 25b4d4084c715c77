"""PyTorch Geometric with the sampler of pyg-lib. ../minibatch/main.cpp is spool's side."""

import itertools
import sys
import warnings
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.typing
from server import Settings, Workload
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GATConv, SAGEConv
from torch_server import TorchServer

FEATURES, CLASSES = 64, 16


# Each layer computes only the rows that the next one reads, which beats trim_to_layer.
def blocks_of(batch: Any) -> list[tuple[torch.Tensor, int]]:
    seeds, near, _ = batch.num_sampled_nodes
    inner = batch.edge_index[:, : batch.num_sampled_edges[0]]
    return [(batch.edge_index, seeds + near), (inner, seeds)]


def drop(x: torch.Tensor) -> torch.Tensor:
    # This is faster than F.dropout on the CPU.
    return x * torch.rand_like(x).lt_(0.4).mul_(1 / 0.4)


def drop_projection(_layer: Any, inputs: tuple[Any, Any, dict[str, Any]]) -> Any:
    sources, targets = inputs[2]["x"]
    return *inputs[:2], inputs[2] | {"x": (drop(sources), targets)}


def attend(layer: Any, x: torch.Tensor, edges: torch.Tensor, rows: int) -> torch.Tensor:
    return layer((x, x[:rows]), edges)


def drop_and_attend(layer: Any, x: torch.Tensor, edges: torch.Tensor, rows: int) -> Any:
    return attend(layer, drop(x), edges, rows)


def average(layer: Any, x: torch.Tensor, edges: torch.Tensor, rows: int) -> torch.Tensor:
    # A CSR matrix selects the fused kernel, which makes no message for each edge.
    parts = index2ptr(edges[1], rows), edges[0], torch.ones(edges.size(1))
    return layer((x, x[:rows]), torch.sparse_csr_tensor(*parts, (rows, x.size(0))))


def model_of(settings: Settings) -> tuple[Any, Any, Any, Any]:
    """The two layers, the function that applies one, and the activation."""
    if settings["model"] == "sage":
        return SAGEConv(FEATURES, 256), SAGEConv(256, CLASSES), average, F.relu
    if settings["model"] == "attention":
        return GATConv(FEATURES, 64, 4), GATConv(256, CLASSES), attend, F.relu
    if settings.get("dropout") == "off":
        return GATConv(FEATURES, 8, 8), GATConv(64, CLASSES), attend, F.elu
    hidden, output = GATConv(FEATURES, 8, 8, dropout=0.6), GATConv(64, CLASSES, dropout=0.6)
    for layer in hidden, output:
        layer.register_propagate_forward_pre_hook(drop_projection)
    return hidden, output, drop_and_attend, F.elu


def minibatch(settings: Settings, inputs: list[Any]) -> Workload:
    columns, batches, x, labels, values = inputs
    nodes, degree = columns.shape
    edges = torch.empty(2, nodes, degree, dtype=torch.int64)
    edges[0], edges[1] = columns, torch.arange(nodes)[:, None]
    graph = Data(x=x, y=labels.long(), edge_index=edges.flatten(1))
    # Calling a loader samples around the nodes that it is given.
    batch_of = NeighborLoader(graph, [int(settings["neighbours"])] * 2, is_sorted=True)
    chosen = itertools.cycle(batches.long())

    hidden, output, apply, activation = model_of(settings)
    parameters = dict(torch.nn.ModuleDict({"hidden": hidden, "output": output}).named_parameters())
    for name in sorted(parameters):
        size = parameters[name].numel()
        parameters[name].data.view(-1).copy_(values[:size])
        values = values[size:]
    adam = torch.optim.Adam(parameters.values(), fused=True)

    def step() -> list[Any]:
        batch = batch_of(next(chosen))
        first, second = blocks_of(batch)
        adam.zero_grad()
        logits = apply(output, activation(apply(hidden, batch.x, *first)), *second)
        F.cross_entropy(logits, batch.y[: len(logits)]).backward()
        adam.step()
        return [logits]

    return Workload(step)


class GraphServer(TorchServer):
    def start(self, name: str, *words: str) -> Workload:
        if (name, *words) not in self.prepared:
            self.prepared.clear()  # Each workload may hold gigabytes of edges.
        return super().start(name, *words)


if __name__ == "__main__":
    if not torch_geometric.typing.WITH_PYG_LIB:
        sys.exit("pyg-lib does not load, and any other sampler would make a weaker peer")
    warnings.simplefilter("ignore")
    GraphServer(minibatch=minibatch).serve(f"PyTorch Geometric {torch_geometric.__version__}")
