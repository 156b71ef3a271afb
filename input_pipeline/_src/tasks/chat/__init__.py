"""From the messages in a record to texts, and the stretches of them that are learnt."""
