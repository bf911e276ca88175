"""The GPU as the host sees it: the driver, streams, graphs and the limits of each card."""
