"""Runs the settings that `dovetail layout` gives for train_step, on a small decoder."""

import json
import subprocess

import torch.nn.functional as F
from run_support import BINARY
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, VOCABULARY, SEQUENCE = 16, 32, 8
SIZES = f"--layers 4 --hidden {WIDTH} --ffn {WIDTH} --heads 2 --vocab {VOCABULARY}"
RUN = f"{SIZES} --seq-len {SEQUENCE} --gpus 2 --global-batch 8 --microbatch 2 --kernels eager"


class Layer(nn.Module):
    """With a mesh of experts, half of the tokens go to each rank's."""

    def __init__(self, experts):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.experts = experts and nn.Linear(WIDTH, WIDTH, bias=False)
        self.group = experts and experts["ep"].get_group().group_name

    def exchange(self, x):
        return collectives.all_to_all_single_autograd(x, None, None, self.group)

    def forward(self, x):
        if self.experts:
            x = x + self.exchange(self.experts(self.exchange(x)))
        return x + self.down(self.up(x).tanh())


class Decoder(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(Layer(experts) for _ in range(4))

    def forward(self, input_ids, labels=None, **_):
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def layout_of(choices):
    flags = f"{RUN} --recompute none --device H100 --trainer train_step --db none {choices}"
    printed = subprocess.check_output([BINARY, "layout", *flags.split(), "--json"])
    return json.loads(printed)["layouts"][0]


def step_of(layout):
    """The settings run as they are, but for the device."""
    names, text = {}, layout["settings"]["text"].replace('"cuda"', '"cpu"')
    meshes, call = text.split("# Build the model here.")
    exec(meshes, names)
    names["model"] = Decoder(names.get("experts"))
    for layer in names["model"].layers if layout["tp"] > 1 else ():
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(layer, names["mesh"]["tp"], plan)
    exec(call, names)
    return names["step"]
