"""Finds a model's weights, and cuts its modules into blocks."""
