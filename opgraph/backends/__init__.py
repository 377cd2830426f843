"""Kernels, the devices that they run on, and the choice among them."""
