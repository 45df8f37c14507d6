"""A compiler for distributed PyTorch training."""
