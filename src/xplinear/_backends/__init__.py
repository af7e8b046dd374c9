"""Each library's adapter, and the routes that are faster there than the definitions."""
