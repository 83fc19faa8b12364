"""Every feature through every interface, beside the fastest peer or the same work in-process."""
