"""The compact state dict of a model."""
