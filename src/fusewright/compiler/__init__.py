"""The torch.compile pass: recognize, plan, select, check, commit."""
