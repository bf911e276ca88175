"""Parameter buffers, and the launchers that take them to a GPU or to the emulator."""
