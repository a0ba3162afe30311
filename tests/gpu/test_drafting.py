"""Drafts, again on the GPU."""

from integrations.test_drafts import folder, load, plain, test_generate_drafts_inside_the_budget  # noqa: F401
