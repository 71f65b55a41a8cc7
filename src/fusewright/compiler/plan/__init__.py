"""Grows a region round each record. Its outputs are whatever is used outside it."""
