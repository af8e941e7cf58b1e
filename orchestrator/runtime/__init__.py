"""Turns a case into a step that can be run: process groups, parallelism, executors, phases."""
