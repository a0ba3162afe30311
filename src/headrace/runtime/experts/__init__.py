"""Weights of which a pass needs only some rows: experts and embeddings."""
