"""Connects trained models to a pipeline. Each framework has a package that implements `framework.Framework`."""
