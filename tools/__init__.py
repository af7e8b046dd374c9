"""What the nox sessions need to build and try wheels for other systems."""
