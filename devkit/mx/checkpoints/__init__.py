"""Reading the quantised checkpoints of other libraries, lazily."""
