"""What every layer shares: call records, dtypes, type names and the adapter's interface."""
