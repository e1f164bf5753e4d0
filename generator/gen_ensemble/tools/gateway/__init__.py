"""A plain JSON API in front of pipelines. It converts rows and results, and holds no ranking logic."""
