"""Benchmark environments, registered under OfflineEval/."""
