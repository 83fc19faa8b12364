"""The tensorpier server. Its interface is the `tensorpier-server` command and the wire; these modules are internal."""
