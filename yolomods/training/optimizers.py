"""Parameter groups, and the optimisers that a plan asks for."""

from collections.abc import Iterable

from torch import nn, optim
from torch.nn.modules.batchnorm import _NormBase

from yolomods.training.recipe import Plan

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def parameters_by_role(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Trainable `weights`, `norms` (scales) and `biases`. Rank would mislead: DynamicConv's biases are a table."""
    roles: dict[str, list[nn.Parameter]] = {"weights": [], "norms": [], "biases": []}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if parameter.requires_grad:
            role = "biases" if name.endswith("bias") else "norms" if isinstance(owner, _NORMS) else "weights"
            roles[role].append(parameter)
    return roles


def build_optimizers(model: nn.Module, plan: Plan) -> list[optim.Optimizer]:
    groups = [{"name": role, "params": parameters} for role, parameters in parameters_by_role(model).items()]
    optimizer: optim.Optimizer
    if plan.optimizer == "sgd":
        optimizer = optim.SGD(groups, plan.lr, plan.momentum, nesterov=plan.momentum > 0)
    else:
        optimizer = optim.AdamW(groups, plan.lr, betas=(plan.momentum, 0.999))
    follow_plan([optimizer], plan, epoch=0, batch=0)
    return [optimizer]


def follow_plan(optimizers: Iterable[optim.Optimizer], plan: Plan, epoch: int, batch: int) -> None:
    """Set the rates, decay and momentum for a batch. They depend only on its place in the run, so resuming is exact."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = plan.rate(epoch, batch, bias=group["name"] == "biases")
            group["weight_decay"] = plan.weight_decay if group["name"] == "weights" else 0.0
            if "momentum" in group:
                group["momentum"] = plan.momentum_at(epoch, batch)
