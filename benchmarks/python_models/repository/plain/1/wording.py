"""A module beside a model."""


def shout(word):
    return word.decode().upper().encode()
