"""Imported by the server that ranks are forked from: pays once for Inductor's first compilation."""

import contextlib
import gc

gc.set_threshold(100_000)  # as in conftest.py

import enable_support  # noqa: F401
import torch
import torch.distributed.tensor.parallel
import training_models  # noqa: F401

import dovetail.torch

with contextlib.suppress(ImportError):
    from transformers import LlamaForCausalLM  # noqa: F401

dovetail.torch.enable(db="none")
dovetail.torch.disable()
# No gradients: autograd's engine may start threads, and then refuses to run in a forked process.
with torch._inductor.config.patch(fx_graph_cache=False):
    torch.compile(lambda x: (x @ x).sin())(torch.ones(32, 32))
torch.compiler.reset()
torch._inductor.codecache.torch_key()  # a hash of PyTorch's source, which is in every cache key
gc.freeze()  # a collection in a rank would copy every page that it shares with the server
