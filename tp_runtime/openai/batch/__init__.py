"""Batch jobs: OpenAI's batch JSONL in and out, resumable after a kill."""
