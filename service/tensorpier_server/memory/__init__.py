"""The bounds on what the server holds: on the device, and on the way in and out."""
