"""PyTorch's SyncBatchNorm refuses a CPU. This has its collectives, one each way, around the CPU's own kernels."""

from typing import Any

import torch
from torch import distributed, nn


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, layer: nn.Module) -> Any:
        own = torch.stack(torch.batch_norm_update_stats(x, None, None, 0.0))
        distributed.all_gather(everyones := [torch.empty_like(own) for _ in range(distributed.get_world_size())], own)
        means, variances = torch.stack(everyones).unbind(1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance, layer.momentum)
        context.save_for_backward(x, weight, mean, variance)
        context.eps = layer.eps
        return nn.functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, layer.eps)

    @staticmethod
    def backward(context: Any, change: torch.Tensor) -> Any:
        x, weight, mean, variance = context.saved_tensors
        direct, *own = torch.ops.aten.native_batch_norm_backward(
            change, x, weight, mean, variance, None, None, False, context.eps, [True] * 3
        )
        distributed.all_reduce(sums := torch.stack(own))
        scale = (variance + context.eps).rsqrt()
        slope, shift = -sums * weight * scale / (x.numel() // len(weight) * distributed.get_world_size())
        slope, shift = (slope * scale)[:, None, None], (shift - mean * slope * scale)[:, None, None]
        return direct.addcmul_(x, slope).add_(shift), *own, None


class BatchNorm(nn.BatchNorm2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Normalise.apply(x, self.weight, self.bias, self)
