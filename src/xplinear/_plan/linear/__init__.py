"""The rules of `linear`, of its gradients, and of a layer's arrays."""
