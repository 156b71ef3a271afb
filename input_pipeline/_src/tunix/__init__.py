"""Feeds Tunix's trainers. Tunix itself is imported only when one is connected.

connecting.py   `connect`, which tells the kinds of trainer apart
supervised.py   SFT and DPO: batches on the devices, and a loss for packed rows
prompts.py      RL: whole batches of prompts, and the place among them
checkpoints.py  adds the data's state to Tunix's checkpoints, also under MaxText
"""

from .checkpoints import ITEM, remembered_by_step, resume_or_restart
from .connecting import connect
