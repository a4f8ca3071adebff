"""Trains with the plan of a whole step, on PyTorch's kernels and process groups.

_step.py has `train_step` and the module that it returns. For each kind of batch, _planning.py
traces the stages and has the library plan them. _pieces.py turns the plan's pieces into functions,
_functions.py compiles those, and _program.py calls them in the plan's order. _messages.py passes
tensors between stages, _parameters.py shards the parameters and gives them their gradients, and
_world.py keeps the processes in step.
"""
