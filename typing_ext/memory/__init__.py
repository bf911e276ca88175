"""Arrays and places in them: loads, stores, atomics and shared memory."""
