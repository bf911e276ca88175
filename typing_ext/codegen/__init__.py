"""Writing IR: typing rules, data models, the instruction table and inline assembly."""
