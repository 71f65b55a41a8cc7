"""Whole models: preparing their weights, compiling them and explaining them."""
