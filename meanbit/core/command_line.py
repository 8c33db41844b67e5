"""The one way to write a command that a message or report prints."""

import shlex


def command(verb: str, store: str, collection: str | None = None, **options: object) -> str:
    """A command line. Options are the functions' keywords; None and False leave one out."""
    words = ["meanbit", verb, store or "STORE", *(["-c", collection] if collection else [])]
    for name, value in options.items():
        if value is not None and value is not False:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
