"""Routing to experts."""
