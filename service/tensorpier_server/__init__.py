"""The tensorpier server.

Its interface is the `tensorpier-server` command, the wire and the `bmcpu` module. All other modules are internal.
"""
