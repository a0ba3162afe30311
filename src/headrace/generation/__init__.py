"""Text, images and adapters from a loaded model, for the command and the server."""
