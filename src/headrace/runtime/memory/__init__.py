"""Holds weights in their tiers, and brings them to the device."""
