"""devkit beside its fastest peer, on the shapes that users bring."""
