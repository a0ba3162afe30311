"""`headrace serve`: OpenAI's API in front of one model, whose passes all clients share."""
