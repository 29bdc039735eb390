"""From recorded operations to machine code: lower, fuse, schedule, emit."""
