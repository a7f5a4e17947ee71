"""Chats: what a template is given, how each family writes reasoning and tool calls, and reading those back."""
