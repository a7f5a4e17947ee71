"""OpenAI's requests and replies, for the server and for batch jobs. Nothing here needs the `serve` extra."""
