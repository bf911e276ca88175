"""The host path: read a call's arguments, plan its launches, and run the plan."""
