"""An object whose pickle runs code when it is loaded."""


class PicklePayload:
    def __reduce__(self):
        return open, ("sprung", "w")
