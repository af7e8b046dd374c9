"""The rules of `indexed_linear` and of its gradients."""
