"""Benchmarks of each op against its baselines. Each op's module defines `generate_cases`."""
