"""The host side of a launch: arrays of every kind, arguments, and the two back ends."""
