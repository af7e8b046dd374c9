"""Converting torch models: a client of the public functions and layers."""
