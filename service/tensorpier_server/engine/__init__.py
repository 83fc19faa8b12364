"""What the server does with a request, whichever front end it came through."""
