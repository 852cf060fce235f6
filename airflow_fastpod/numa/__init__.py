"""Prepares pods for NUMA-aware schedulers, and predicts which nodes can take them. No I/O."""
