"""OpenAI's API: its requests and replies, the HTTP server and batch jobs."""
