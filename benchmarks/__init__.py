"""Black-box speed and accuracy benchmarks; see docs/performance.md."""
