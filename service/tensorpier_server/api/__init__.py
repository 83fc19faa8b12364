"""The front ends. They authenticate and decode a request, call `Engine` or `Admin`, and encode the response."""
