"""The saved format: one safetensors file, with the graph as versioned JSON in its metadata."""
