"""What a log says beyond one value: diagnostics, comparison, risk and planning."""
