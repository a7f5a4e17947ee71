"""`LLM` and `AsyncLLM`: checks and tokenises inputs, names adapters, and turns sampled tokens into completions."""
