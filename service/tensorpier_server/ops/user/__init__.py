"""Ops that the operator adds: bmcpu's op 3."""
