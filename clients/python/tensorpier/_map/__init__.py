"""`map`: many calls in flight at once, and their results in order."""
