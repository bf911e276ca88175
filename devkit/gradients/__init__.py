"""devkit's operations under autograd and torch.compile. This loads with the first such call."""
