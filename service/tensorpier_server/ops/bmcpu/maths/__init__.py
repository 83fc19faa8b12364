"""The arithmetic that ops share. It checks nothing: its callers have."""
