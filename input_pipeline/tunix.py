"""Feeds Tunix's trainers, and keeps the data's place in their checkpoints.

    import input_pipeline.tunix

    train, evaluation = input_pipeline.tunix.connect(trainer, config)
    trainer.train(train, evaluation)

It needs no MaxText, and Tunix is not modified.
"""

from input_pipeline._src.tunix import connect

__all__ = ["connect"]
