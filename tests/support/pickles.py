"""Helps to write pickles that no ordinary object would give."""


class Call:
    """Is pickled as a call of the function with those arguments."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call
