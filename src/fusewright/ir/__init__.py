"""The data that every stage shares: dtypes, symbolic integers, graphs and scalar expressions."""
