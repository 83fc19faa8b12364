"""Arithmetic that several families of device ops share."""
