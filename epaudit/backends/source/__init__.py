"""The model that a graph was exported from, such as a PyTorch module, as a backend."""
