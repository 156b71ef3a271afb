"""Which row goes where. Pure integer logic over summaries, run alike on every host."""
