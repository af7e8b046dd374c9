"""The frozen parameter: a tensor subclass over frozen layers, and what computes with it."""
