"""The embedded cluster that the demo, the benchmark and the tests share. Only its node is a stand-in."""
