"""The parts of dovetail that need PyTorch."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ModuleNotFoundError("dovetail.torch needs PyTorch: pip install torch", name="torch")

from ._export import export

__all__ = ["export"]
