"""Mixture-of-experts."""
