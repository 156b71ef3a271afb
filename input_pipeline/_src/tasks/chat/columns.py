"""The columns of a chat or a pair that are read though the config does not name them."""

OPTIONAL_COLUMNS = ("tools", "system", "history", "chat_template_kwargs")
