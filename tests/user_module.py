"""A module of the user's, whose globals a test changes at run time."""

VOCABULARY = {}


def encode(word):
    return VOCABULARY.get(word, -1)
