"""What each op means: its options, the layout of its outputs and a plain-torch reference."""
