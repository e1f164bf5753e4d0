"""The commands that work with a build: init, inspect, predict, evaluate, verify and compare."""
