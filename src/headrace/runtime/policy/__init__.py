"""Decides when to make a new plan, and for how much memory."""
