"""Where DeepEP defines its buffers."""
