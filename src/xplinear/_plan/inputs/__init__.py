"""What callers pass, as arrays of one library: conversions, shapes, labels and units."""
