"""A long mixed load with faults, and a load beyond capacity. Both check every answer, and can fail."""
