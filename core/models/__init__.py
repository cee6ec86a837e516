"""From a model name to a compiled model with a KV cache."""
