"""The models, for PyTorch."""

import itertools
import sys

import synced
import torch
import workload
from torch import nn


class Block(nn.Module):
    def __init__(self, before: int, filters: int) -> None:
        super().__init__()
        stride = filters // before
        self.body = nn.Sequential(convolve(before, filters, 3, stride), nn.ReLU(True), convolve(filters, filters, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else convolve(before, filters, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class Bottleneck(Block):
    def __init__(self, before: int, filters: int) -> None:
        nn.Module.__init__(self)
        stride = 2 if before == 2 * filters else 1
        first = [convolve(before, filters, 1, 1), nn.ReLU(True), convolve(filters, filters, 3, stride), nn.ReLU(True)]
        self.body = nn.Sequential(*first, convolve(filters, 4 * filters, 1, 1))
        self.shortcut = nn.Identity() if before == 4 * filters else convolve(before, 4 * filters, 1, stride)


class Embedding(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(workload.TOKENS, width), nn.Parameter(torch.zeros(length, width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tokens(tokens) + self.positions


class Head(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.mean(1))


class Decoder(nn.Module):
    """A block of GPT-2."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend, self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        hidden = (nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.feed = nn.Sequential(nn.LayerNorm(width), *hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attend(x).unflatten(-1, (3, workload.GPT2["heads"], -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class GPT2(nn.Module):
    def __init__(self, length: int, tokens: int, width: int, blocks: int, **_: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(tokens, width), nn.Parameter(torch.zeros(length, width))
        nn.init.uniform_(self.tokens.weight, -0.05, 0.05)
        self.blocks = nn.Sequential(*(Decoder(width) for _ in range(blocks)), nn.LayerNorm(width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return (self.blocks(self.tokens(tokens) + self.positions) @ self.tokens.weight.T).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(workload.TOKENS, workload.WIDTH)
        self.cells = nn.LSTM(workload.WIDTH, workload.UNITS, batch_first=True)
        self.cells.bias_hh_l0.requires_grad_(False)  # Keras has one bias.

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.cells(self.tokens(tokens))[1][0][0]


def dense(widths: list[int]) -> list[nn.Module]:
    pairs = itertools.pairwise([*widths, 10])
    return [layer for sizes in pairs for layer in (nn.Linear(*sizes), nn.ReLU(True))][:-1]


def convolve(before: int, filters: int, size: int, stride: int) -> nn.Module:
    whole = nn.SyncBatchNorm if workload.ON_GPU else synced.BatchNorm
    normalisation = (whole if sys.argv[5] == "global" else nn.BatchNorm2d)(filters)
    return nn.Sequential(nn.Conv2d(before, filters, size, stride, size // 2, bias=False), normalisation)


def layers(name: str) -> list[nn.Module]:
    if name in workload.HIDDEN:
        return dense([784, *workload.HIDDEN[name]])
    if name == "gpt2":
        return [GPT2(*workload.SHAPES[name], **workload.GPT2)]
    if name == "lstm":
        return [Recurrent(), nn.Linear(workload.UNITS, 10)]
    if name == "recommender":  # NCCL carries no sparse gradients.
        table = nn.Embedding(*workload.TABLE, sparse=not workload.ON_GPU)
        return [table, nn.Flatten(), *dense([workload.SHAPES[name][0] * workload.TABLE[1], *workload.RANKER])]
    if name in workload.TRANSFORMERS:
        width, count = workload.TRANSFORMERS[name]
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = (nn.TransformerEncoderLayer(width, workload.HEADS, 4 * width, **options) for _ in range(count))
        return [Embedding(*workload.SHAPES[name], width), *blocks, Head(width, 10)]
    if name == "cnn":
        stages = [(nn.Conv2d(*sizes, 5, padding=2), nn.ReLU(True), nn.MaxPool2d(2)) for sizes in ((1, 32), (32, 64))]
        return [*stages[0], *stages[1], nn.Flatten(), nn.Linear(3136, 1024), nn.ReLU(True), nn.Linear(1024, 10)]
    if name == "resnet50":
        filters = [count for count, blocks in workload.STAGES for _ in range(blocks)]
        stem = [convolve(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        blocks = map(Bottleneck, (64, *(4 * count for count in filters)), filters)
        return [*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 10)]
    widths = (16, 16, 16, 32, 32, 32, 64, 64, 64)
    blocks = map(Block, (16, *widths), widths)
    return [convolve(3, 16, 3, 1), nn.ReLU(True), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
