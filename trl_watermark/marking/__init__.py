"""Writing a mark into weights. It needs no trainer."""
