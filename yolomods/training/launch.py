"""The devices and nodes of a run, from its options and from the torchrun or srun that started it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from yolomods.errors import UserError
from yolomods.hardware import parse_devices


@dataclass(frozen=True)
class Launch:
    """`devices` are one node's."""

    devices: list[torch.device]
    nodes: int = 1
    environments: Sequence[Any] = ()

    def trainer_options(self) -> dict[str, Any]:
        kind = self.devices[0].type
        devices = [device.index for device in self.devices] if kind == "cuda" else len(self.devices)
        return {"accelerator": kind, "devices": devices, "num_nodes": self.nodes}


def plan_launch(written: Sequence[str] | None) -> Launch:
    devices, environ = parse_devices(written), os.environ
    environments: list[Any] = []
    if "TORCHELASTIC_RUN_ID" in environ:
        launcher, processes = "torchrun", int(environ["WORLD_SIZE"])
        nodes = int(environ.get("GROUP_WORLD_SIZE") or processes // int(environ["LOCAL_WORLD_SIZE"]))
    elif int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        launcher, processes, nodes = "srun", int(environ["SLURM_STEP_NUM_TASKS"]), int(environ["SLURM_STEP_NUM_NODES"])
        # Lightning's own requeueing saves in mid-epoch, and resumes from whatever it finds in the working folder.
        environments.append(SLURMEnvironment(auto_requeue=False))
    else:
        # In a batch job of one task, Lightning would wait for processes that SLURM never starts.
        return Launch(devices, 1, [LightningEnvironment()] if "SLURM_NTASKS" in environ else [])

    per_node, remainder = divmod(processes, nodes)
    if not written or list(written) in (["cpu"], ["cuda"]):
        devices = parse_devices(list(map(str, range(per_node)))) if devices[0].type == "cuda" else devices * per_node
    if remainder or len(devices) != per_node:
        raise UserError(
            f"{launcher} started {processes} processes on {nodes} node(s), but --device names {len(devices)} a node. "
            "Start one process for each device, as many on every node."
        )
    return Launch(devices, nodes, environments)
