"""The recurrence of a gated delta net or a Mamba-2 layer."""
