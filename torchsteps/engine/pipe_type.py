"""A forward declaration of ``Pipeline``.

A pipeline is made of pieces, yet ``|`` on a piece gives one. So the class is handed down to here once it is defined,
and no import points up. Type checkers read ``pipe_type.pyi`` in place of this file.
"""

Pipeline: type


def define(pipeline: type) -> None:
    global Pipeline
    Pipeline = pipeline
