"""Speed and strength beside other libraries. See docs/benchmarks.md."""
