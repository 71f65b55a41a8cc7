"""Peer memory for a process group: its set-up, its test and its end."""
