"""Shape suites, and the timings behind the shipped models."""
