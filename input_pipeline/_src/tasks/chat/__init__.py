"""From the messages in a record to texts, and the spans of them that are learnt.

A record goes through these steps:

    conversations.py  reads it, with columns.py, prompts.py and messages.py
    coverage.py       checks that the template shows all of it, with outlines.py and variables.py
    renderer.py       writes its text, with templates.py and sandbox.py
    replies.py        finds the replies in that text, with marks.py
    masks.py          finds them among its tokens
"""
