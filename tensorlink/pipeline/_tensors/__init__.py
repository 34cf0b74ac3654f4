"""Tensors in nested values, on meshes and in autograd graphs. Nothing here knows of stages."""
