"""Conversations, their templates and their loss masks."""
