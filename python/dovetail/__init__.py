"""Overlap scheduling and runtime estimation for distributed training.

This package imports without PyTorch; whatever needs PyTorch is in `dovetail.torch`.
"""
