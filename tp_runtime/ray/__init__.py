"""Ray's libraries. `data.generate` and `serve.build_openai_app` are public; the rest is private."""
