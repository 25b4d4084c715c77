"""Compares the peak resident memory of the three training examples with PyTorch's.

usage: PYTHON bench/peer/torch_examples.py BUILD/bin

Each side runs in a process of its own. spool runs the example itself, on its default data.
PyTorch holds random data of the same sizes and takes a few steps of the same model, which can only
understate its peak.
"""

import importlib
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Left for the child to import, since a child's peak starts from its parent's size.
torch: Any = None


def train(model: Any, loss_at: Callable[[int], Any]) -> None:
    adam = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(20):
        adam.zero_grad()
        loss_at(step).backward()
        adam.step()


def image_classifier() -> None:
    nn = torch.nn

    def shrink(channels: int) -> list[Any]:
        return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True), nn.MaxPool2d(2)]

    stem = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), *shrink(32))
    pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Conv2d(32, 16, 1))
    branches = [nn.Conv2d(32, 16, 1), nn.Conv2d(32, 32, 3, padding=1), pooled]
    head = nn.Sequential(
        *shrink(64), nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    images = torch.randint(256, (70_000, 1, 28, 28), dtype=torch.uint8)

    def loss_at(step: int) -> Any:
        x = stem(images[128 * step : 128 * (step + 1)] / 255)
        logits = head(torch.cat([branch(x) for branch in branches], 1))
        return nn.functional.cross_entropy(logits, torch.randint(10, (128,)))

    train(nn.ModuleList([stem, *branches, head]), loss_at)


def speech_ctc() -> None:
    nn = torch.nn
    layers = []
    for inputs, stride in [(40, 2), *[(128, 1)] * 5]:
        layers += [nn.Conv1d(inputs, 128, 5, stride, 2, bias=False), nn.BatchNorm1d(128)]
        layers += [nn.ReLU(inplace=True), nn.Dropout(0.2)]
    model = nn.Sequential(*layers, nn.Conv1d(128, 29, 1))
    # 13 minutes of speech. Most of the prompts are short, and the longest take 10 seconds.
    lengths = [800, 400, 200, 150, 100] * 12
    batches = [torch.randn(8, 40, frames) for frames in lengths]

    def loss_at(step: int) -> Any:
        scores = model(batches[step]).permute(2, 0, 1).log_softmax(2)
        labels = torch.randint(1, 29, (8, len(scores) // 4))
        return nn.functional.ctc_loss(scores, labels, [len(scores)] * 8, [labels.size(1)] * 8)

    train(model, loss_at)


def graph_attention() -> None:
    nn, dropout = torch.nn, torch.nn.functional.dropout
    nodes, edges = 10_000, 120_000
    features, (rows, columns) = torch.rand(nodes, 196), torch.randint(nodes, (2, edges))
    shapes = [(196, 8, 8), (2, 1, 8, 8), (64, 1, 10), (2, 1, 1, 10)]
    p = nn.ParameterList(0.1 * torch.randn(shape) for shape in shapes)

    def attend(x: Any, weight: Any, scorers: Any) -> Any:
        projected = torch.tensordot(dropout(x, 0.6), weight, 1)
        own, other = (projected * scorers).sum(3)
        powers = nn.functional.leaky_relu(own[rows] + other[columns], 0.2).exp()
        attention = powers / torch.zeros_like(own).index_add(0, rows, powers)[rows]
        messages = dropout(attention, 0.6)[..., None] * dropout(projected, 0.6)[columns]
        return torch.zeros_like(projected).index_add(0, rows, messages).flatten(1)

    def loss_at(_: int) -> Any:
        logits = attend(nn.functional.elu(attend(features, p[0], p[1])), p[2], p[3])
        return nn.functional.cross_entropy(logits[:200], torch.randint(10, (200,)))

    train(p, loss_at)


EXAMPLES = {
    image_classifier: "--epochs=1",
    speech_ctc: "--epochs=40",
    graph_attention: "--steps=20",
}


def peak_and_output(*command: str | Path) -> tuple[float, bytes]:
    """The peak is in MB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        output = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return usage.ru_maxrss * 1024 / 1e6, output


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] == "--twin":
        torch = importlib.import_module("torch")
        torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports much more.
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
        globals()[sys.argv[2]]()
    elif len(sys.argv) == 2:
        print(
            "| Example | spool MB | PyTorch MB | The same without its imports |\n|---|--:|--:|--:|"
        )
        for twin, length in EXAMPLES.items():
            name = twin.__name__
            ours, _ = peak_and_output(Path(sys.argv[1], name), "--device=cpu", length)
            theirs, imports = peak_and_output(sys.executable, __file__, "--twin", name)
            print(f"| `{name}` | {ours:.0f} | {theirs:.0f} | {theirs - float(imports):.0f} |")
    else:
        sys.exit(__doc__)
