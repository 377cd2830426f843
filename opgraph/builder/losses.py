"""Now `lost_sizes`."""

from opgraph.builder.lost_sizes import Loss, final_type, find_losses

__all__ = ["Loss", "final_type", "find_losses"]
