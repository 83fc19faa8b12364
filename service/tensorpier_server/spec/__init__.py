"""Plain descriptions that the server and its workers share: jobs, signatures, shape rules and what to load."""
